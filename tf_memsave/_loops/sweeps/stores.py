"""Numbered slots for checkpoints or reserves.

A store only knows how to read and write. Its contents are in the carry of the loop that fills it.
"""

import abc
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tf_memsave._loops.sweeps.control import Control, HostList
from tf_memsave._tf import internals, placement
from tf_memsave._tf.aliases import Index, Tensors
from tf_memsave._tf.ordering import zeros_after
from tf_memsave._tf.placement import Swap
from tf_memsave._tf.shapes import maximum


class Store(abc.ABC):
    """Each slot takes a list of tensors with the shapes and dtypes of `like`."""

    def __init__(self, like: Tensors, swap: Swap | None = None, host: str | None = None) -> None:
        self._like, self._swap = like, swap
        self._homes = [swap.host if swap else host if _is_count(x) else None for x in like]

    @abc.abstractmethod
    def empty(self, capacity: Index, after: Any = ()) -> Any: ...

    @abc.abstractmethod
    def write(self, contents: Any, slot: Index, values: Tensors) -> Any: ...

    @abc.abstractmethod
    def read(self, contents: Any, slot: Index) -> Tensors: ...

    def _at_home(self, fn: Callable[..., tf.Tensor], *columns: Tensors) -> Tensors:
        """Maps `fn` over the tensors of a slot, each on the device that stores it."""
        results = []
        for home, *arguments in zip(self._homes, *columns):
            with placement.on(home):
                results.append(fn(*(x.items if isinstance(x, HostList) else x for x in arguments)))
        return results

    def _fetched(self, values: Tensors) -> Tensors:
        if not self._swap:
            return values
        with tf.device(self._swap.device):
            return [tf.identity(value) for value in values]


def _is_count(x: tf.Tensor) -> bool:
    """TensorFlow works out int32 on the host. From a list on a GPU, each read would wait."""
    return x.dtype == tf.int32 and x.shape.rank in (0, 1)


def make_store(control: Control, like: Tensors, swapped: bool = False) -> Store:
    kind = _PythonStore if control.unrolled else _BufferStore if control.in_xla else ListStore
    return kind(like, control.swap if swapped else None, control.host)


class ListStore(Store):
    """Tensor lists, which hold their elements by reference."""

    def empty(self, capacity: Index, after: Any = ()) -> Tensors:
        return self._lists(
            lambda x: tf.raw_ops.TensorListReserve(
                element_shape=-1, num_elements=capacity, element_dtype=x.dtype
            ),
            self._like,
        )

    def write(self, contents: Tensors, slot: Index, values: Tensors) -> Tensors:
        return self._lists(
            lambda items, value: tf.raw_ops.TensorListSetItem(
                input_handle=items, index=slot, item=value, resize_if_index_out_of_bounds=True
            ),
            contents,
            values,
        )

    def read(self, contents: Tensors, slot: Index) -> Tensors:
        def item(items: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
            value = tf.raw_ops.TensorListGetItem(
                input_handle=items, index=slot, element_shape=-1, element_dtype=like.dtype
            )
            value.set_shape(like.shape)
            return value

        return self._fetched(self._at_home(item, contents, self._like))

    def last_or_zeros(self, contents: Tensors, count: Index) -> Tensors:
        """The last of `count` slots, or zeros if there is none."""
        size = maximum(count, 1)

        def item(items: tf.Tensor, like: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
            value = tf.raw_ops.TensorListGetItem(
                input_handle=items, index=size - 1, element_shape=shape, element_dtype=like.dtype
            )
            value.set_shape(like.shape)
            return value

        shapes = [tf.shape(x) for x in self._like]
        return self._fetched(self._at_home(item, self.truncate(contents, size), self._like, shapes))

    def truncate(self, contents: Tensors, size: Index) -> Tensors:
        return self._lists(
            lambda items: tf.raw_ops.TensorListResize(input_handle=items, size=size), contents
        )

    def stack(self, contents: Tensors, shapes: list[list[Index]]) -> Tensors:
        return self._at_home(
            lambda items, shape, x: tf.raw_ops.TensorListStack(
                input_handle=items, element_shape=tf.cast(shape, tf.int32), element_dtype=x.dtype
            ),
            contents,
            shapes,
            self._like,
        )

    def unstack(self, stacked: Tensors) -> Tensors:
        return self._lists(
            lambda x: tf.raw_ops.TensorListFromTensor(tensor=x, element_shape=-1), stacked
        )

    def _lists(self, fn: Callable[..., tf.Tensor], *columns: Tensors) -> Tensors:
        lists = zip(self._homes, self._at_home(fn, *columns))
        return [HostList(items) if home else items for home, items in lists]


class _BufferStore(Store):
    """Dense buffers. A tensor list could not leave an XLA computation for a tape outside it."""

    def empty(self, capacity: Index, after: Any = ()) -> Tensors:
        slots = [maximum(capacity, 1)]
        return [zeros_after(after, tf.concat([slots, tf.shape(x)], 0), x.dtype) for x in self._like]

    def write(self, contents: Tensors, slot: Index, values: Tensors) -> Tensors:
        return [set_row(buffer, slot, value) for buffer, value in zip(contents, values)]

    def read(self, contents: Tensors, slot: Index) -> Tensors:
        return [tf.gather(buffer, slot) for buffer in contents]


class _Slots:
    """Not a nest, so that `wait_for` on the carry does not copy every stored tensor."""

    def __init__(self) -> None:
        self.values: dict[int, Tensors] = {}


class _PythonStore(Store):
    """For unrolled loops, where a slot number is known at trace time."""

    def empty(self, capacity: Index, after: Any = ()) -> _Slots:
        return _Slots()

    def write(self, contents: _Slots, slot: int, values: Tensors) -> _Slots:
        if self._swap:
            values = self._at_home(lambda value: tf.identity_n([value])[0], values)
        contents.values[slot] = values
        return contents

    def read(self, contents: _Slots, slot: int) -> Tensors:
        return self._fetched(contents.values[slot])


def set_row(buffer: tf.Tensor, row: Index, value: tf.Tensor) -> tf.Tensor:
    """`buffer[row] = value`."""
    return set_slice(buffer, 0, row, value[tf.newaxis])


def set_slice(buffer: tf.Tensor, axis: int, start: Index, values: tf.Tensor) -> tf.Tensor:
    return set_block(buffer, {axis: start}, values)


def set_block(buffer: tf.Tensor, starts: Mapping[int, Index], values: tf.Tensor) -> tf.Tensor:
    """Puts `values` at the `starts` of some axes, in place if nothing else refers to `buffer`.

    On a CPU, `tf.tensor_scatter_nd_update` would copy the whole buffer every time.
    """
    if internals.in_xla_context():
        corner = [starts.get(axis, 0) for axis in range(buffer.shape.rank)]
        result = internals.dynamic_update_slice(buffer, values, tf.stack(corner))
    else:
        axes, dims = range(max(starts) + 1), tf.shape(values)
        result = tf.raw_ops.TensorStridedSliceUpdate(
            input=buffer,
            begin=tf.stack([starts.get(axis, 0) for axis in axes]),
            end=tf.stack([starts[axis] + dims[axis] if axis in starts else 0 for axis in axes]),
            strides=[1] * len(axes),
            value=values,
            end_mask=sum(1 << axis for axis in axes if axis not in starts),
        )
    result.set_shape(buffer.shape)
    return result
