"""The rule for engine loops: time passes through, and the state is carried from chunk to chunk."""

from collections.abc import Iterator, Sequence

import tensorflow as tf

from tf_memsave._analysis.inference import Inference
from tf_memsave._analysis.lengths import Lengths
from tf_memsave._analysis.shapes import Shapes
from tf_memsave._loops.kernel import Span
from tf_memsave._loops.options import LoopOptions
from tf_memsave._loops.requests import StandIn
from tf_memsave._loops.stand_ins import BackwardStandIn, ForwardStandIn
from tf_memsave._loops.unknown_shapes import layout_at
from tf_memsave._ops import extents
from tf_memsave._ops.axes import Axes, Labels, NoRule
from tf_memsave._schedule.loops.plan import Sizes
from tf_memsave._tf.aliases import Gradients, Index, Tensors
from tf_memsave._tf.shapes import dimensions, known
from tf_memsave._tiling.carriers.carrier import TIME, Carrier, Outputs


def recurrences(stand_ins: Sequence[StandIn]) -> Iterator[Carrier]:
    backwards = [own for own in stand_ins if isinstance(own, BackwardStandIn)]
    for forward in (own for own in stand_ins if isinstance(own, ForwardStandIn)):
        recurrence = Recurrence(forward, [own for own in backwards if own.forward is forward])
        if recurrence.can_be_chunked:
            yield recurrence


class Recurrence(Carrier):
    """An engine loop whose kernel can take a chunk as one span."""

    def __init__(self, forward: ForwardStandIn, backwards: list[BackwardStandIn]) -> None:
        self.forward, self.backwards = forward, {own.op: own for own in backwards}
        self._kernel, self._order = forward.loop.kernel, forward.loop.order
        self.ops = [forward.op, *self.backwards]

    @property
    def can_be_chunked(self) -> bool:
        """A loop that the user gave options keeps them."""
        forward, kernel = self.forward, self._kernel
        return (
            bool(forward.inputs.xs and (self.backwards or forward.infers))
            and not (forward.stops_on_data or forward.is_built or forward.loop.control.unrolled)
            and forward.options == LoopOptions()
            and kernel.longest_span > 1
            and not kernel.sparse_constants
        )

    def rule(self, op: tf.Operation, known: Inference) -> Axes:
        forward, backward = self.forward, self.backwards.get(op)
        inputs = (backward or forward).inputs
        sequences = [*inputs.xs, *(backward.d_outputs if backward else ())]
        labels = {id(x): self._labels(known.rank(x)) for x in sequences if x is not None}
        for index, x in enumerate([*inputs.constants, *inputs.state]):
            labels.setdefault(id(x), [(index, axis) for axis in range(known.rank(x))])
        if backward is None:
            [steps] = known.value(forward.steps) if tf.is_tensor(forward.steps) else [None]
            length = known.dims(inputs.xs[0])[labels[id(inputs.xs[0])].index(TIME)]
            if not extents.assume_equal(length, steps or extents.Extent(forward.steps)):
                raise NoRule
            pairs = [*zip(forward.state, inputs.state)]
            outputs = {y.value_index: self._labels(y.shape.rank) for y in forward.outputs}
        else:
            pairs = [*zip(tf.nest.flatten(backward.results), tf.nest.flatten(inputs))]
            outputs = {}
        outputs |= {y.value_index: labels[id(x)] for y, x in pairs if y is not None}
        # By position, since one tensor could be both a sequence and a constant.
        where = self._arguments(op, list(range(len(op.inputs))))
        timed = {*where[0].xs, *(where[2] if backward else ())} - {None}
        own = {i: labels[id(op.inputs[i])] for i in {*tf.nest.flatten(where[0]), *timed}}
        if any((TIME in own[i]) != (i in timed) for i in own):
            raise NoRule
        axes, order = self._axes(op, own, outputs), self._order
        axes.direction *= -1 if order.reads_backwards else 1
        if order.reads_backwards != order.writes_backwards:
            results = ((), [y.value_index for y in forward.outputs])
            axes.mirrored = {
                TIME: ([i for i in where[2] if i is not None], ()) if backward else results
            }
        return axes

    def sizes(self, shapes: Shapes) -> Sizes | None:
        found = layout_at(self.forward, shapes.of)
        return found and found[0].sizes

    def first_state(self, op: tf.Operation, inputs: Tensors, lengths: Lengths) -> Gradients:
        arguments = self._arguments(op, inputs)
        return arguments[1] if op in self.backwards else arguments[0].state

    def run_forward(
        self, inputs: Tensors, state: Tensors, span: Index | None, saves: bool
    ) -> tuple[Outputs, Tensors, Tensors]:
        forward = self.forward
        constants, _, xs = self._arguments(forward.op, inputs)[0]
        run = self._kernel.forward if saves else self._kernel.advance
        new_state, ys, *reserve = run(constants, state, self._span(xs, span))
        for new, old in zip(new_state, state):
            new.set_shape(old.shape)
        outputs = {
            y.value_index: self._unpadded(v, xs, self._order.writes_backwards)
            for y, v in zip(forward.outputs, ys)
        }
        return outputs, new_state, reserve[0] if saves else []

    def run_backward(
        self,
        op: tf.Operation,
        inputs: Tensors,
        reserve: Tensors,
        d_state: Gradients,
        span: Index | None,
        is_replay: bool = False,
    ) -> tuple[Outputs, Gradients]:
        backward = self.backwards[op]
        (constants, _, xs), _, d_outputs, _ = self._arguments(op, inputs)
        d_outputs = [
            d if d is None else self._padded(d, span, self._order.writes_backwards)
            for d in d_outputs
        ]
        wanted = backward.wanted
        wanted = wanted._replace(constants=[False] * len(constants)) if is_replay else wanted
        arguments = self._span(xs, span), reserve, d_state, d_outputs, wanted
        found = self._kernel.backward(constants, *arguments, self._kernel.in_flight)
        d_xs = [
            d if d is None else self._unpadded(d, xs, self._order.reads_backwards) for d in found.xs
        ]
        promised = [*backward.results.constants, *backward.results.xs]
        outputs = {
            result.value_index: tf.zeros_like(x) if d is None else tf.convert_to_tensor(d)
            for result, d, x in zip(promised, [*found.constants, *d_xs], [*constants, *xs])
            if result is not None
        }
        return outputs, found.state

    def last_outputs(self, op: tf.Operation, state: Gradients) -> Outputs:
        if op in self.backwards:
            pairs = zip(self.backwards[op].results.state, state)
            return {result.value_index: d for result, d in pairs if result is not None}
        outputs = {result.value_index: x for result, x in zip(self.forward.state, state)}
        return outputs | {self.forward.held.value_index: tf.constant(True)}

    def blanks(self, op: tf.Operation) -> int:
        return self.backwards.get(op, self.forward).result_count

    def _labels(self, rank: int) -> Labels:
        time = self._order.time_axis(rank)
        return [
            TIME if axis == time else "row" if axis < time else object() for axis in range(rank)
        ]

    def _arguments(self, op: tf.Operation, inputs: list) -> tuple:
        """The nest of a stand-in's arguments, with `inputs` in place of its op's."""
        stand_in, given = self.backwards.get(op, self.forward), iter(inputs[self.blanks(op) :])
        return tf.nest.map_structure(
            lambda leaf: next(given) if tf.is_tensor(leaf) else leaf, stand_in.arguments
        )

    def _count(self, xs: Tensors) -> Index:
        return dimensions(xs[0])[self._order.time_axis(xs[0].shape.rank)]

    def _span(self, xs: Tensors, span: Index | None) -> Span:
        count = tf.convert_to_tensor(self._count(xs))
        return Span(
            [self._padded(x, span, self._order.reads_backwards) for x in xs],
            count,
            tf.range(count if span is None else span),
        )

    def _padded(self, chunk: tf.Tensor, span: Index | None, is_reversed: bool) -> tf.Tensor:
        """In the kernel's order, and as long as every other chunk, so that it compiles once."""
        chunk = self._order.swap_time(chunk)
        chunk = tf.reverse(chunk, [0]) if is_reversed else chunk
        if span is None or (not tf.is_tensor(span) and chunk.shape[0] == span):
            return chunk
        padded = tf.pad(chunk, [[0, span - tf.shape(chunk)[0]], *[[0, 0]] * (chunk.shape.rank - 1)])
        padded.set_shape([known(span), *chunk.shape[1:]])
        return padded

    def _unpadded(self, values: tf.Tensor, xs: Tensors, is_reversed: bool) -> tf.Tensor:
        values = values[: self._count(xs)]
        return self._order.swap_time(tf.reverse(values, [0]) if is_reversed else values)
