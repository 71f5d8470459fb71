"""Finds out whether a loop keeps its shapes where sizes are unknown. The engine needs that.

The extents of the body's results are worked out from those of its inputs. Where the graph does not
show them to equal those that it was given, as when a carry is added to a row, a run has to tell.
"""

from collections.abc import Hashable, Sequence

import numpy as np
import tensorflow as tf

from tf_memsave._analysis.inference import Inference
from tf_memsave._analysis.lengths import Lengths
from tf_memsave._analysis.shape_values import ShapeValues
from tf_memsave._ops import extents
from tf_memsave._ops.extents import Extent, Unknown
from tf_memsave._program.pure import PureProgram
from tf_memsave._program.rule import detached_graph
from tf_memsave._tf.aliases import Tensors
from tf_memsave._trace.loops.traced_while import LeftAlone

_UNSTEADY = "what it carries or collects may change its shape from step to step"


def required_equalities(
    program: PureProgram, carry_count: int, args: Tensors, captured: Tensors
) -> list[tuple[Extent, Extent]]:
    """The pairs of extents that must be equal for each carry and each output to keep its shape.

    A stack of rows may stand for an argument.

    Raises:
        LeftAlone: if the shapes depend on more than those of the inputs.
    """
    before, after = program.arg_specs[:carry_count], program.output_specs
    if any(x.shape.rank is None for x in after) or not all(
        new.shape.is_subtype_of(old.shape) for old, new in zip(before, after)
    ):
        raise LeftAlone(_UNSTEADY)
    if all(x.shape.is_fully_defined() for x in after):
        return []
    graph, outer = detached_graph("shapes"), _OuterLengths([*args, *captured])
    with graph.as_default():
        inputs = [
            [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in specs]
            for specs in (program.arg_specs, program.captured_specs, program.state_specs)
        ]
        results, _ = program(inputs[0], inputs[1], inputs[2], first_run=False)
    pairs = [*zip(inputs[0], args), *zip(inputs[1], captured)]
    given = {id(x): outer.dims(source, x.shape) for x, source in pairs if x.shape.rank is not None}
    values = ShapeValues()
    for x, source in zip(inputs[1], captured):
        if x.dtype in (tf.int32, tf.int64) and x.shape.rank == 0:  # Most often the batch size.
            values.give(x, np.array(outer.length(source, None)))
    known = Inference(graph.get_operations(), (), given, values)
    equal: list[tuple[Extent, Extent]] = []

    def from_outside(unknown: Unknown) -> Extent:
        if unknown.tensor is None or unknown.extent in outer.lengths.values():
            return unknown.rebuilt(lambda part: part.substituted(from_outside))
        if not unknown.likely:
            raise LeftAlone(f"{_UNSTEADY}, after its op {unknown.tensor.op.type}")
        first, *others = (own.substituted(from_outside) for own in unknown.likely)
        equal.extend((first, other) for other in others)
        return first

    shapes = [[n.substituted(from_outside) for n in known.dims(y)] for y in results]
    for old, new in zip(inputs[0][:carry_count], shapes):
        equal += zip(known.dims(old), new)
    if not all(extents.assume_equal(*pair) for pair in equal):
        raise LeftAlone(_UNSTEADY)
    return [(a, b) for a, b in dict.fromkeys(equal) if a != b]


def run_time_check(equal: Sequence[tuple[Extent, Extent]]) -> tf.Tensor | None:
    """An int32 that is 1 if the shapes hold and else 0, or None if they always do."""
    lengths = Lengths([extent for pair in equal for extent in pair], {})
    differences = [tf.abs(lengths.exact(a) - lengths.exact(b)) for a, b in equal]
    # Integer ops only, so that the result is an extent too.
    return 1 - tf.minimum(tf.add_n(differences), 1) if differences else None


def has_rows_of(tensor: tf.Tensor, batch: tf.Tensor) -> bool:
    """Whether the graph shows that each unknown size of `tensor` is the length of `batch`."""
    unknown = [axis for axis, size in enumerate(tensor.shape) if size is None]
    outer = _OuterLengths([batch, tensor] if unknown else [])
    return all(outer.length(tensor, axis) == outer.length(batch, 0) for axis in unknown)


class _OuterLengths:
    """Gives the lengths of some tensors one unknown where the graph shows them to be equal."""

    def __init__(self, tensors: Tensors) -> None:
        self._known = Inference(_shaping_ops([*filter(tf.is_symbolic_tensor, tensors)]))
        self.lengths: dict[Hashable, Extent] = {}

    def dims(self, tensor: tf.Tensor, shape: tf.TensorShape) -> tuple[Extent, ...]:
        """Those of its last axes, so that they are the same in a row and in the stack of rows."""
        return tuple(
            self.length(tensor, axis) if size is None else Extent(size)
            for axis, size in enumerate(shape, -shape.rank)
        )

    def length(self, tensor: tf.Tensor, axis: int | None) -> Extent:
        """With no `axis`, its value."""
        key: Hashable = id(tensor), axis
        if tf.is_symbolic_tensor(tensor):
            found = (
                self._known.known_value(tensor) if axis is None else self._known.exact_dims(tensor)
            )
            key = key if found is None else np.asarray(found, object).item(axis or 0)
        return self.lengths.setdefault(key, extents.of_axis(tensor, axis))


def _shaping_ops(tensors: Tensors) -> list[tf.Operation]:
    """The ops from which the unknown sizes of `tensors` come, in running order."""
    found: set[tf.Operation] = set()
    pending = list(tensors)
    while pending:
        x = pending.pop()
        if x.op not in found and (x.dtype.is_integer or not x.shape.is_fully_defined()):
            found.add(x.op)
            pending += x.op.inputs
    graphs = dict.fromkeys(x.graph for x in tensors)
    return [op for graph in graphs for op in graph.get_operations() if op in found]
