"""Custom cells on the native library, which interprets a script of their step.

`translation` turns a traced step into a `formula`, and `gradient` differentiates that. `passes`
links the scripts for a span, `ops` runs one, and `remainder` computes the inputs that they take.
"""
