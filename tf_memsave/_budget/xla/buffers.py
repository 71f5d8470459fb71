"""Reads from a compiled program's `HloProto` what a call of it allocates."""

import math
from typing import Any


def peak_bytes(program: Any) -> int:
    """An updated variable is written over its parameter. Constants are part of the program."""
    return sum(
        each.size
        for each in program.buffer_assignment.buffer_allocations
        if not (each.is_entry_computation_parameter or each.is_constant or each.is_thread_local)
    )


def workspace_bytes(program: Any) -> int:
    """cuBLAS gets a workspace of 4 to 32 MiB, however small the product, as its last result."""
    return max(
        (
            math.prod(op.shape.tuple_shapes[-1].dimensions)
            for computation in program.hlo_module.computations
            for op in computation.instructions
            if op.custom_call_target.startswith("__cublas") and op.shape.tuple_shapes
        ),
        default=0,
    )
