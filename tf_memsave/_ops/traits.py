"""Asks the records what an op is. One that has no record has no trait."""

import functools
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_memsave._ops.record import Trait
from tf_memsave._ops.table import RECORDS
from tf_memsave._tf import internals

PRODUCT = (
    Trait.MATRIX_PRODUCT
    | Trait.CONVOLUTION
    | Trait.CONVOLUTION_INPUT_GRADIENT
    | Trait.CONVOLUTION_FILTER_GRADIENT
    | Trait.FACTORISATION
)


def has(op: tf.Operation, traits: Trait) -> bool:
    """Whether `op` has any of `traits`."""
    return op.type in types_with(traits)


@functools.cache
def types_with(traits: Trait) -> frozenset[str]:
    return frozenset(op_type for op_type, own in RECORDS.items() if own.traits & traits)


def is_view(op: tf.Operation, shape_of: Callable[[tf.Tensor], tuple[int, ...]]) -> bool:
    """Whether every result of `op` shares the memory of its first input."""
    if has(op, Trait.VIEW_IF_SAME_SIZE):
        return math.prod(shape_of(op.inputs[0])) == math.prod(shape_of(op.outputs[0]))
    if op.type == "Cast":
        return op.inputs[0].dtype == op.outputs[0].dtype
    return has(op, Trait.VIEW) or (op.type == "Unpack" and op.get_attr("axis") == 0)


def can_repeat(op_type: str, get_attr: Callable[[str], Any]) -> bool:
    """`is_repeatable` for one op, whose attributes may settle what its type leaves open."""
    if op_type in types_with(Trait.REPEATABLE_WITHOUT_DROPOUT):
        return not get_attr("dropout")
    return is_repeatable(op_type)


@functools.cache
def is_repeatable(op_type: str) -> bool:
    """Whether running an op of this type again gives the same result, and does nothing else.

    For a call, a branch or a loop, ask about the ops inside.
    """
    if op_type in types_with(Trait.REPEATABLE):
        return True
    op_def = internals.op_def_of(op_type)
    if op_def is None or op_def.is_stateful or op_type in types_with(Trait.UNREPEATABLE):
        return False
    # An op with a seed may own a random generator without being marked stateful.
    return not any(attr.name == "seed" or "func" in attr.type for attr in op_def.attr)
