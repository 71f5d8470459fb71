"""Custom cells on the native library, which interprets a script of their step.

traced step -> `translation` -> `formula` -> `gradient` -> `passes` -> `script` -> `ops`
"""
