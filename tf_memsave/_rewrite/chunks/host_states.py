"""Keeps the states that a chunked recurrence starts each chunk from in host memory."""

from typing import NamedTuple

import tensorflow as tf

from tf_memsave._tf import placement
from tf_memsave._tf.aliases import Index, Tensors


class HostStates(NamedTuple):
    """One array for each part of the state. Its row 0 answers for chunks that do not exist.

    The arrays are resources, which stay on the host. A list that passed through a branch would be
    copied to the device whole. What loops carry instead is a flow: a number for each array, which
    orders its reads after its writes.
    """

    host: str
    handles: Tensors
    like: list[tf.TensorSpec]

    @classmethod
    def of(cls, host: str, first: Tensors, is_read_once: bool) -> tuple["HostStates", Tensors]:
        """Returns the store, and its flow."""
        with tf.device(host):
            arrays = [
                tf.raw_ops.TensorArrayV3(
                    size=1, dtype=x.dtype, dynamic_size=True, clear_after_read=is_read_once
                )
                for x in first
            ]
        specs = [tf.TensorSpec(x.shape, x.dtype) for x in first]
        store = cls(host, [array.handle for array in arrays], specs)
        return store, store.write([array.flow for array in arrays], -1, first)

    def write(self, flow: Tensors, chunk: Index, state: Tensors) -> Tensors:
        with tf.device(self.host):
            return [
                tf.raw_ops.TensorArrayWriteV3(handle=handle, index=chunk + 1, value=x, flow_in=own)
                for handle, own, x in zip(self.handles, flow, state)
            ]

    def fetch(self, flow: Tensors, chunk: Index, count: Index) -> Tensors:
        with tf.device(self.host):
            row = tf.where(tf.less(chunk, count), tf.maximum(chunk + 1, 0), 0)
            state = [
                tf.raw_ops.TensorArrayReadV3(handle=handle, index=row, flow_in=own, dtype=x.dtype)
                for handle, own, x in zip(self.handles, flow, self.like)
            ]
        for x, spec in zip(state, self.like):
            x.set_shape(spec.shape)
        return [*map(placement.copied_here, state)]
