"""One record for each type of op: what it is, what it costs, and how it runs on chunks.

To add an op, add an entry to the `RECORDS` of its family, and a case to `tests/ops/`.
"""
