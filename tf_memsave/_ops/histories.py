"""Estimates what loops and branches hold for the backward pass, in lists and optional values."""

import dataclasses
import math
import os
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from tf_memsave._ops import traits
from tf_memsave._ops.record import Trait
from tf_memsave._tf import internals, operations

# Stands for a dimension that nothing tells. Plans depend on it little, bytes do.
NOMINAL_LENGTH = 32
# An op in a branch writes a result while it reads another, which no list of outputs shows.
_TEMPORARIES_OF_A_BRANCH = 2
_APPENDED_INPUT = {"TensorListPushBack": 1, "TensorListSetItem": 2}
# The inputs that every loop has, and that the gradient of one has.
_MAXIMUM_ITERATIONS, _FORWARD_COUNT = 1, 2


class Sizer(Protocol):
    """Gives the tensors of one graph definite shapes."""

    def of(self, tensor: tf.Tensor) -> tuple[int, ...]: ...

    def size(self, tensor: tf.Tensor) -> int: ...

    def value(self, tensor: tf.Tensor) -> Any: ...

    def inside(self, op: tf.Operation, graph: tf.Graph) -> "Sizer":
        """The same for a graph that `op` runs."""


class AsTraced:
    def of(self, tensor: tf.Tensor) -> tuple[int, ...]:
        dims = tensor.shape if tensor.shape.rank else ()
        return tuple(NOMINAL_LENGTH if n is None else n for n in dims)

    def size(self, tensor: tf.Tensor) -> int:
        return math.prod(self.of(tensor)) * tensor.dtype.size * operations.is_dense(tensor)

    def value(self, tensor: tf.Tensor) -> Any:
        return tf.get_static_value(tensor)

    def inside(self, op: tf.Operation, graph: tf.Graph) -> Sizer:
        return self


class InnerBytes(NamedTuple):
    """What is held from a forward pass to its backward pass, and what that needs on top."""

    held: int = 0
    working: int = 0
    is_complete: bool = True

    @property
    def total(self) -> int:
        return self.held + self.working


_engine_loops: weakref.WeakKeyDictionary[tf.Graph, list[InnerBytes]] = weakref.WeakKeyDictionary()


class Temporaries(NamedTuple):
    """The bytes that a weight's update works in, which its While op would not tell."""

    in_rows: int
    whole: int


updates_in_rows: weakref.WeakKeyDictionary[tf.Operation, Temporaries] = weakref.WeakKeyDictionary()


def note_engine_loop(sizes: InnerBytes) -> None:
    """Notes a loop of the graph that is being traced. Its ops would not tell what it takes."""
    if not tf.executing_eagerly():
        _engine_loops.setdefault(tf.compat.v1.get_default_graph(), []).append(sizes)


def of_engine_loops(graph: tf.Graph) -> InnerBytes:
    """Those of `graph` and of the branches in it."""
    branches = (op for op in graph.get_operations() if op.type in operations.BRANCHES)
    inner = (of_engine_loops(own) for op in branches for own in operations.subgraphs(op))
    loops = [InnerBytes(), *_engine_loops.get(graph, ()), *inner]
    held, working, is_complete = zip(*loops)
    return InnerBytes(sum(held), max(working), all(is_complete))


def bytes_held_by(ops: Iterable[tf.Operation]) -> int:
    """In the lists and optional values that the loops and branches among `ops` hand on."""
    return sum(
        size
        for op in ops
        if op.type in operations.LOOPS | operations.BRANCHES
        for index, size in _held(op, AsTraced()).items()
        if op.outputs[index].consumers()
    )


def _held(op: tf.Operation, shapes: Sizer) -> dict[int, int]:
    if op.type in operations.LOOPS:
        return examine(op, shapes).list_bytes
    return examine_branch(op, shapes).held_bytes if op.type in operations.BRANCHES else {}


@dataclasses.dataclass(frozen=True)
class Branch:
    """A `tf.cond` or a `tf.switch_case`, at its largest.

    Attributes:
      held_bytes: The size of each output that wraps a tensor for the gradient, by its index.
      scratch_bytes: What it takes on top while it runs.
      is_complete: False if it has a loop whose size is unknown.
    """

    held_bytes: dict[int, int]
    scratch_bytes: int
    is_complete: bool


def examine_branch(op: tf.Operation, shapes: Sizer) -> Branch:
    ways = [_way(op, graph, shapes.inside(op, graph)) for graph in operations.subgraphs(op)]
    return Branch(
        max((way.held_bytes for way in ways), key=lambda sizes: sum(sizes.values())),
        max(way.scratch_bytes for way in ways),
        all(way.is_complete for way in ways),
    )


def _way(op: tf.Operation, graph: tf.Graph, shapes: Sizer) -> Branch:
    sizes, counted, loops = {}, set(), of_engine_loops(graph)
    is_complete = loops.is_complete
    for index, output in enumerate(graph.outputs):
        wrapping = _source(output, shapes).op
        if wrapping.type != "OptionalFromValue" or not op.outputs[index].consumers():
            continue
        item = _source(wrapping.inputs[0], shapes)
        if item.dtype == tf.variant:
            sizes[index] = _held(item.op, shapes).get(item.value_index, 0)
            if item.op.type in operations.LOOPS:
                is_complete &= examine(item.op, shapes).iterations is not None
        else:
            is_new = not traits.has(item.op, Trait.RESIDENT) and id(item) not in counted
            sizes[index] = shapes.size(item) * is_new
        counted.add(id(item))
    if sizes:
        sizes[max(sizes)] += loops.held
    made = (y for own in graph.get_operations() if _allocates(own) for y in own.outputs)
    largest = max(map(shapes.size, made), default=0)
    return Branch(sizes, _TEMPORARIES_OF_A_BRANCH * largest + loops.working, is_complete)


def _allocates(op: tf.Operation) -> bool:
    return not traits.has(op, Trait.RESIDENT | Trait.VIEW | Trait.FORWARDS)


@dataclasses.dataclass(frozen=True)
class PlainLoop:
    """A loop that no plan can look into.

    Attributes:
      iterations: None where the graph does not tell.
      list_bytes: The size of each output that is a list of tensors, by the output's index.
      scratch_bytes: What the iterations that run at the same time take on top.
    """

    op: tf.Operation
    iterations: int | None
    list_bytes: dict[int, int]
    scratch_bytes: int


def examine(op: tf.Operation, shapes: Sizer) -> PlainLoop:
    condition, body = internals.loop_graphs(op)
    inner_shapes = shapes.inside(op, body)
    iterations = iterations_of(op, condition, shapes)
    count = NOMINAL_LENGTH if iterations is None else iterations
    list_bytes = {index: size * count for index, size in _appended(body, inner_shapes).items()}
    in_flight = min(count, op.get_attr("parallel_iterations"))
    at_once = min(in_flight, os.cpu_count() or 1)
    working = in_flight * _summed(body, inner_shapes), at_once * _temporaries(body, inner_shapes)
    return PlainLoop(op, iterations, list_bytes, max(working))


def _temporaries(body: tf.Graph, shapes: Sizer) -> int:
    """What an iteration makes and drops again."""
    passed_on = {id(_source(output, shapes)) for output in body.outputs}
    ops = [own for own in body.get_operations() if own.inputs and _allocates(own)]
    kept = [own.inputs[_APPENDED_INPUT[own.type]] for own in ops if own.type in _APPENDED_INPUT]
    passed_on.update(id(_source(item, shapes)) for item in kept)
    made = (y for own in ops for y in own.outputs if id(y) not in passed_on)
    return _TEMPORARIES_OF_A_BRANCH * max(map(shapes.size, made), default=0)


def _appended(body: tf.Graph, shapes: Sizer) -> dict[int, int]:
    """The bytes that one iteration adds to each list. Lists share what they have in common."""
    next_value = dict(zip(map(id, body.inputs), body.outputs))
    counted: set[int] = set()
    sizes = {}
    # The lists that the gradient adds come last and live longest, so they get what is shared.
    for index, output in reversed(list(enumerate(body.outputs))):
        appending = _source(output, shapes).op
        if appending.type == "AddN":  # The gradient of reading a list adds a list of one item.
            appending = appending.inputs[-1].op
        if appending.type not in _APPENDED_INPUT:
            continue
        item = _source(appending.inputs[_APPENDED_INPUT[appending.type]], shapes)
        item = _source(next_value.get(id(item), item), shapes)
        if traits.has(item.op, Trait.RESIDENT) or id(item) in counted:
            continue
        counted.add(id(item))
        sizes[index] = shapes.size(item)
        if item.dtype == tf.variant:
            sizes[index] = _held(item.op, shapes).get(item.value_index, 0)
    return sizes


def _summed(body: tf.Graph, shapes: Sizer) -> int:
    """The bytes of the terms that an iteration adds to running sums, such as weight gradients."""
    sums = [(total, _source(new, shapes).op) for total, new in zip(body.inputs, body.outputs)]
    return sum(
        shapes.size(total)
        for total, op in sums
        if op.type == "AddN" and any(_source(term, shapes) is total for term in op.inputs)
    )


def _source(tensor: tf.Tensor, shapes: Sizer) -> tf.Tensor:
    while traits.is_view(tensor.op, shapes.of):
        tensor = tensor.op.inputs[0]
    return tensor


def iterations_of(op: tf.Operation, condition: tf.Graph, shapes: Sizer) -> int | None:
    if shapes.value(op.inputs[_MAXIMUM_ITERATIONS]) == 0:  # An engine loop has taken its steps.
        return 0
    outer = dict(zip(map(id, condition.inputs), op.inputs))

    def number(tensor: tf.Tensor) -> float | None:
        is_given = id(tensor) in outer
        value = shapes.value(outer[id(tensor)]) if is_given else tf.get_static_value(tensor)
        return None if value is None or value.size != 1 else float(value.item())

    bounds = [number(op.inputs[_MAXIMUM_ITERATIONS])]
    for test in condition.get_operations():
        if test.type in operations.COMPARISONS and test.inputs[0].dtype.is_integer:
            side, may_equal = operations.COMPARISONS[test.type]
            low, high = number(test.inputs[side]), number(test.inputs[1 - side])
            if low is not None and high is not None:
                bounds.append(high - low + may_equal)
    known = [bound for bound in bounds if bound is not None and bound >= 0]
    if known:
        return math.ceil(min(known))
    counted_by = op.inputs[_FORWARD_COUNT].op if len(op.inputs) > _FORWARD_COUNT else op
    if counted_by is not op and counted_by.type in operations.LOOPS:
        return iterations_of(counted_by, internals.loop_graphs(counted_by)[0], shapes)
    unstacked = [t.op.inputs[0] for t in op.inputs if t.op.type == "TensorListFromTensor"]
    return next((shapes.of(tensor)[0] for tensor in unstacked if shapes.of(tensor)), None)
