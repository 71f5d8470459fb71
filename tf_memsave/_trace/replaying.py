"""Whether the ops of a loop, a cell or a branch can run a second time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_memsave._program import program
from tf_memsave._tf import operations, tables


def named(op: tf.Operation) -> str:
    return f'{op.type} ("{op.name}")'


def obstacle(
    ops: Sequence[tf.Operation],
    handles: Mapping[int, Any],
    objection: Callable[[tf.Operation, Any], str | None],
) -> str | None:
    """A clause that says why they cannot, if so.

    `objection` has the caller's own reasons. It gets each plain op, with what `handles` has under
    the `id` of the variable that the op uses.
    """
    if lookup := tables.mutable_lookup(ops):
        return f"its op {named(lookup)} reads a table that may change"
    for leaf, handle in (use for op in ops for use in operations.handle_users(op, handles)):
        if not program.can_replay(leaf):
            return f"its op {named(leaf)} cannot be run a second time"
        if reason := objection(leaf, handle):
            return reason
    return None
