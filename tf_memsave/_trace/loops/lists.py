"""Takes the tensor lists, which are what a `tf.TensorArray` is in a graph, out of a loop.

A list that the loop only reads becomes a dense tensor. A list that it writes stays outside: each
step's item is an output of the engine, and all are put into the list afterwards.
"""

import dataclasses

import tensorflow as tf

from tf_memsave._tf import internals, operations
from tf_memsave._tf.aliases import Index
from tf_memsave._tf.shapes import dimensions, is_known_to_be, known
from tf_memsave._trace.loops.counters import Counters, known_integer
from tf_memsave._trace.loops.traced_while import LeftAlone, TracedWhile

GET, SET, LENGTH = "TensorListGetItem", "TensorListSetItem", "TensorListLength"


@dataclasses.dataclass(frozen=True)
class WrittenList:
    """A list that gets at most one item in each step.

    Attributes:
        stride: how far the index moves at each step.
        rereads: the results of reading the item that the step before has written.
        lengths: the results of asking for the length. There are some only if the loop appends.
    """

    position: int
    write: tf.Operation
    stride: int
    is_conditional: bool
    rereads: list[tf.Tensor]
    lengths: list[tf.Tensor]

    @property
    def item(self) -> tf.Tensor:
        return self.write.inputs[2]


def as_tensor(loop: TracedWhile, position: int) -> tf.Tensor:
    """The items of a list that the loop only reads, stacked."""
    graphs = loop.cond, loop.body
    uses = [op for graph in graphs for op in _uses(loop, graph.inputs[position], position)]
    if other := next((op for op in uses if op.type not in (GET, LENGTH)), None):
        raise LeftAlone(f'it hands a tensor list or a dataset to {other.type} ("{other.name}")')
    _require_numbers(uses)
    items = loop.starts[position]
    reads = [op.outputs[0] for op in uses if op.type == GET]
    if not reads:
        return tf.zeros([tf.raw_ops.TensorListLength(input_handle=items), 0], tf.bool)
    source = _unstacked(items)
    if source is not None and internals.have_same_tapes(source, items):
        return source
    shape = reads[0].shape if source is None else source.shape[1:]
    if shape.rank is None or (source is None and not shape.is_fully_defined()):
        raise LeftAlone("it reads a TensorArray whose items may differ in shape")
    stacked = tf.raw_ops.TensorListStack(
        input_handle=items, element_shape=_shape_argument(shape), element_dtype=reads[0].dtype
    )
    stacked.set_shape([None if source is None else source.shape[0], *shape])
    return stacked


def examine_writes(loop: TracedWhile, counters: Counters, position: int) -> WrittenList:
    incoming = loop.body.inputs[position]
    uses = _uses(loop, incoming, position)
    writes = [op for op in uses if op.type == SET]
    is_plain = all(op.type in (GET, SET, LENGTH) for op in uses) and len(writes) == 1
    if not is_plain or _uses(loop, loop.cond.inputs[position], position):
        raise LeftAlone("it changes a TensorArray in another way than by one write in each step")
    _require_numbers(uses)
    [write] = writes
    if not _is_version(loop, loop.body.outputs[position], position):
        raise LeftAlone("it puts one TensorArray in the place of another")
    is_conditional = loop.origin(loop.body.outputs[position]).op is not write
    lengths = [op.outputs[0] for op in uses if op.type == LENGTH]
    index = loop.origin(write.inputs[1])
    appends = any(index is length for length in lengths) and not is_conditional
    stride = 1 if appends else counters.stride(index)
    if stride is None or (is_conditional and not stride) or (lengths and not appends):
        raise LeftAlone("it writes a TensorArray at an index that does not follow its counter")
    rereads = [op for op in uses if op.type == GET]
    for op in [*rereads, *(length.op for length in lengths)]:
        is_known = loop.origin(op.inputs[0]) is incoming and op.graph is loop.body
        if op.type == GET:
            place = op.inputs[1]
            follows = counters.stride(place) == stride and counters.offset(index, place) == stride
            is_known = is_known and follows and not (is_conditional or appends)
        if not is_known:
            raise LeftAlone("it reads more of a TensorArray than the item of the step before")
    results = [op.outputs[0] for op in rereads]
    return WrittenList(position, write, stride, is_conditional, results, lengths)


def item_before_loop(loop: TracedWhile, counters: Counters, written: WrittenList) -> tf.Tensor:
    """What the first step rereads."""
    read = written.rereads[0]
    item = tf.raw_ops.TensorListGetItem(
        input_handle=loop.starts[written.position],
        index=counters.first(read.op.inputs[1]),
        element_shape=_shape_argument(read.shape),
        element_dtype=read.dtype,
    )
    item.set_shape(read.shape)
    return item


def with_items(
    start: tf.Tensor,
    written: WrittenList,
    first: Index,
    count: Index,
    items: tf.Tensor,
    kept: tf.Tensor | None,
) -> tf.Tensor:
    """The list `start` after the loop. `first` is the index of the first of `count` `items`.

    If `kept` is given, it says for each item whether it was written.
    """
    is_in_order = is_known_to_be(first, 0) and written.stride == 1 and kept is None
    size = _reserved_size(start)
    if is_in_order and known(count) is not None and is_known_to_be(size, count):
        return _from_tensor(items)
    indices = first + written.stride * tf.range(count)
    if internals.in_xla_context():
        return _from_tensor(_updated_buffer(start, indices, items, kept))
    if kept is not None:
        indices, items = tf.boolean_mask(indices, kept), tf.boolean_mask(items, kept)
    length = tf.raw_ops.TensorListLength(input_handle=start)
    needed = tf.reduce_max(indices) + 1
    if written.write.get_attr("resize_if_index_out_of_bounds"):
        # The scatter would grow the list too, but its gradient would not shrink it again.
        start = tf.raw_ops.TensorListResize(input_handle=start, size=tf.maximum(length, needed))
        fits = tf.reduce_all(indices >= 0)
    else:
        fits = tf.reduce_all((indices >= 0) & (indices < length))
    message = "The loop writes outside its TensorArray. The size and the indices are:"
    with tf.control_dependencies([tf.debugging.Assert(fits, [message, length, indices])]):
        indices = tf.identity(indices)
    return tf.raw_ops.TensorListScatterIntoExistingList(
        input_handle=start, tensor=items, indices=indices
    )


def _updated_buffer(
    start: tf.Tensor, indices: tf.Tensor, items: tf.Tensor, kept: tf.Tensor | None
) -> tf.Tensor:
    """XLA cannot scatter into a list, but there a list is one dense buffer anyway."""
    if (size := _reserved_size(start)) is not None:
        buffer = tf.zeros([size, *dimensions(items)[1:]], items.dtype)
    else:
        buffer = tf.raw_ops.TensorListStack(
            input_handle=start, element_shape=tf.shape(items)[1:], element_dtype=items.dtype
        )
        buffer.set_shape([None, *items.shape[1:]])
    if kept is not None:
        kept = tf.reshape(kept, [-1] + [1] * (items.shape.rank - 1))
        items = tf.where(kept, items, tf.gather(buffer, indices[tf.newaxis])[0])
    return tf.tensor_scatter_nd_update(buffer, indices[:, tf.newaxis], items)


def _require_numbers(uses: list[tf.Operation]) -> None:
    for dtype in (op.get_attr("element_dtype") for op in uses if op.type != LENGTH):
        if not (dtype.is_numeric or dtype.is_bool):
            raise LeftAlone(f"it uses a TensorArray of {dtype.name} items")


def _uses(loop: TracedWhile, items: tf.Tensor, position: int) -> list[tf.Operation]:
    """The ops that use a list or a later version of it, but for those that only hand it on."""
    uses: list[tf.Operation] = []
    pending, seen = [items], set()
    while pending:
        version = pending.pop()
        if id(version) in seen:
            continue
        seen.add(id(version))
        for op in dict.fromkeys(version.consumers()):
            if op.type in operations.BRANCHES:
                for branch in operations.subgraphs(op):
                    pairs = zip(branch.inputs, operations.operands(op))
                    pending += [inner for inner, outer in pairs if outer is version]
                pending += [t for t in op.outputs if _is_version(loop, t, position)]
            elif op.type == "Identity":
                pending += op.outputs
            else:
                uses.append(op)
                pending += op.outputs if op.type == SET else []
        for i, output in enumerate(version.graph.outputs):
            # A list that leaves by any other way may be used where it is not followed.
            if output is version and not _leaves_as_itself(loop, version.graph, i, position):
                raise LeftAlone("it puts one TensorArray in the place of another")
    return uses


def _leaves_as_itself(loop: TracedWhile, graph: tf.Graph, index: int, position: int) -> bool:
    if graph is loop.body:
        return index == position
    branching = (op for op in loop.ops if op.type in operations.BRANCHES)
    owner = next(op for op in branching if graph in operations.subgraphs(op))
    return _is_version(loop, owner.outputs[index], position)


def _is_version(loop: TracedWhile, tensor: tf.Tensor, position: int) -> bool:
    """Whether `tensor` is the list at `position`, perhaps written to, whichever branches run."""
    tensor = loop.origin(tensor)
    if tensor.op.type == SET:
        return _is_version(loop, tensor.op.inputs[0], position)
    if tensor.op.type in operations.BRANCHES:
        results = [branch.outputs[tensor.value_index] for branch in operations.subgraphs(tensor.op)]
        return all(_is_version(loop, result, position) for result in results)
    return loop.position(tensor) == position


def _unstacked(items: tf.Tensor) -> tf.Tensor | None:
    """The tensor that a list was made from."""
    return items.op.inputs[0] if _is_made_by(items, "TensorListFromTensor") else None


def _reserved_size(items: tf.Tensor) -> Index | None:
    """The size of a list that nothing has been written to."""
    if not _is_made_by(items, "TensorListReserve"):
        return None
    size = known_integer(items.op.inputs[1])
    return items.op.inputs[1] if size is None else size


def _is_made_by(tensor: tf.Tensor, op_type: str) -> bool:
    return tf.is_symbolic_tensor(tensor) and tensor.op.type == op_type


def _from_tensor(items: tf.Tensor) -> tf.Tensor:
    shape = _shape_argument(items.shape[1:])
    return tf.raw_ops.TensorListFromTensor(tensor=items, element_shape=shape)


def _shape_argument(shape: tf.TensorShape) -> tf.Tensor:
    sizes = -1 if shape.rank is None else [-1 if n is None else n for n in shape]
    return tf.constant(sizes, tf.int32)
