"""The order that `tf.function` will give the uses of each variable when the trace ends."""

import collections
import functools
from collections.abc import Container

import tensorflow as tf

from tf_memsave._ops import histories, traits
from tf_memsave._ops.record import Trait


class VariableUses:
    """Is told of the ops in the order in which they run."""

    def __init__(self, live: Container[tf.Operation]) -> None:
        self._live = live
        self._last_writer: dict[int, tf.Operation] = {}
        self._readers: dict[int, list[tf.Operation]] = collections.defaultdict(list)
        self._is_plain = functools.cache(self._has_only_plain_uses)
        self._is_used_by_rows = functools.cache(_is_used_by_rows)

    def add(self, op: tf.Operation) -> list[tf.Operation]:
        """What `op` waits for: the last write and, unless it only reads, the reads since."""
        earlier = []
        for handle in (id(tensor) for tensor in op.inputs if tensor.dtype == tf.resource):
            if self._last_writer.get(handle, op) is not op:
                earlier.append(self._last_writer[handle])
            if traits.has(op, Trait.READS_VARIABLE):
                self._readers[handle].append(op)
            else:
                earlier += self._readers.pop(handle, [])
                self._last_writer[handle] = op
        return earlier

    def tells_all_of(self, op: tf.Operation) -> bool:
        """Whether `op` will wait for no stateful op besides those that `add` names."""
        is_use = traits.has(op, Trait.READS_VARIABLE | Trait.WRITES_VARIABLE)
        handles = (x for x in op.inputs if x.dtype == tf.resource)
        return (is_use or op in histories.updates_in_rows) and all(
            self._is_plain(handle.op) for handle in handles
        )

    def makes_a_copy(self, read: tf.Operation) -> bool:
        """Once a variable has been used by rows, TensorFlow copies it at every read."""
        return self._is_used_by_rows(read.inputs[0].op, read.inputs[0].value_index)

    def _has_only_plain_uses(self, source: tf.Operation) -> bool:
        """`tf.function` also orders the uses of a handle's copies, and reads that are dead."""
        return traits.has(source, Trait.RESIDENT) and all(
            (op in self._live or (len(op.inputs) == 1 and not op.control_inputs))
            and not any(y.dtype == tf.resource and y.consumers() for y in op.outputs)
            for op in source.outputs[0].consumers()
        )


def _is_used_by_rows(source: tf.Operation, index: int) -> bool:
    return any(traits.has(op, Trait.USES_ROWS) for op in source.outputs[index].consumers())
