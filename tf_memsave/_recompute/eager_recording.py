"""Recomputation in eager mode: each op's tape entry is swapped for one that holds no tensor."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_memsave._ops import traits
from tf_memsave._ops.record import Trait
from tf_memsave._recompute import call_order
from tf_memsave._recompute.recording import Recording
from tf_memsave._recompute.replay import Region, Replayable, Source
from tf_memsave._tf import internals
from tf_memsave._tf.gradients import Gradient, as_list
from tf_memsave._tf.hooks import Hook


class EagerOp(Replayable):
    """An op that has run eagerly."""

    def __init__(
        self,
        region: Region,
        sources: Sequence[Source],
        op_type: str,
        attrs: tuple[Any, ...],
        inputs: Sequence[tf.Tensor],
        outputs: Sequence[tf.Tensor],
    ) -> None:
        super().__init__(region, sources, outputs)
        self._op_type, self._attrs = op_type, attrs
        self.compares = op_type in traits.types_with(Trait.COMPARES_IN_GRADIENT)
        self._references = list(map(weakref.ref, outputs))
        self._device = internals.eager_context().device_name
        self._is_taped = internals.is_watched(outputs)
        self._unwatched = tuple(i for i, x in enumerate(inputs) if not internals.is_watched([x]))

    def replace_tape_entry(
        self, recording: Recording, inputs: list[tf.Tensor], outputs: list[tf.Tensor]
    ) -> None:
        for output in outputs:
            internals.erase_from_tapes(output)
        if self._is_taped:
            is_read = _read_by_gradient(self._op_type, len(inputs), len(outputs))
            self.mark_read(inputs + outputs, is_read)
            tokens = call_order.tokens()
            backward = functools.partial(self._backward, [None] * len(tokens))
            taped_inputs = recording.tape_inputs(self, inputs, tokens)
            internals.record_operation(self._op_type, outputs, taped_inputs, backward)

    def survivor(self, position: int) -> tf.Tensor | None:
        # Whoever holds it may ask for a second-order gradient with respect to it. A copy would
        # hide this use of it from that gradient.
        return self._references[position]()

    def run(self, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        pairs = zip(self._attrs[::2], self._attrs[1::2])
        given = tuple(x for name, value in pairs if value is not None for x in (name, value))
        with tf.device(self._device or None):  # An empty name would mean the CPU.
            outputs = internals.run_eagerly(self._op_type, len(self.outputs), inputs, given)
        if self._is_taped:  # For gradients of gradients.
            internals.record_gradient(self._op_type, inputs, self._attrs, outputs)
        return outputs

    def _backward(self, for_tokens: list[None], *gradients: Gradient) -> Sequence[Gradient]:
        tensors, _ = self.recall(gradients)
        count = len(self.inputs)
        inputs, outputs = tensors[:count], tensors[count:]
        if self.compares:
            outputs = self.run(inputs)
        results = internals.run_gradient_function(
            self._op_type, self._attrs, count, inputs, outputs, gradients, self._unwatched, None
        )
        return [*as_list(results), *for_tokens]


class EagerCustomResult(Replayable):
    """A result of a `tf.custom_gradient`: what its function computed, with another gradient."""

    def __init__(self, region: Region, computed: Source, result: tf.Tensor) -> None:
        super().__init__(region, [computed], [result])
        self._reference = weakref.ref(result)
        # Through this, a second-order tape gets from a copy to the result, which may be gone.
        self._link = tf.constant(0.0)
        internals.record_operation("Identity", [self._link], [result], lambda given: [given])

    def survivor(self, position: int) -> tf.Tensor | None:
        return self._reference()

    def run(self, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        copies = internals.run_eagerly(
            "Identity", 1, inputs, ("T", inputs[0].dtype.as_datatype_enum)
        )
        internals.record_operation("Identity", copies, [self._link], lambda given: [given])
        return copies


class EagerRecording(Recording):
    """Hears of each op of its thread just after it has run and the tapes have recorded it."""

    identify = staticmethod(internals.eager_id)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        context = internals.eager_context()
        # One for each recording: replicas share their list of callbacks.
        callback = functools.partial(_after_fast_op, self)
        context.add_op_callback(callback)
        _current.recording = self
        try:
            with _slow_op_hook:
                yield
        finally:
            _current.recording = None
            context.remove_op_callback(callback)

    def take_in(
        self, op_type: str, inputs: list[tf.Tensor], attrs: Sequence[Any], outputs: list[tf.Tensor]
    ) -> None:
        self.note_conditions(inputs, outputs)
        if op_type == "ReadVariableOp":
            self.sums.note_read(inputs[0], outputs[0], call_order.tokens())
        if not (_is_replayable(op_type, attrs) and self.is_worth_replaying(inputs, outputs)):
            return
        if not internals.has_tangents(inputs):
            sources = [self.source_of(tensor) for tensor in inputs]
            op = EagerOp(self.region, sources, op_type, tuple(attrs), inputs, outputs)
            self.add(op, outputs)
            op.replace_tape_entry(self, inputs, outputs)

    def add_custom_results(self, computed: list[tf.Tensor], results: list[tf.Tensor]) -> None:
        for tensor, result in zip(computed, results):
            if self.is_worth_replaying([tensor], [result]) and not internals.has_tangents([result]):
                self.add(EagerCustomResult(self.region, self.source_of(tensor), result), [result])


class _Current(threading.local):
    recording: EagerRecording | None = None


_current = _Current()


def _after_fast_op(
    recording: EagerRecording,
    op_type: str | bytes,
    inputs: Sequence[tf.Tensor],
    attrs: Sequence[Any],
    outputs: Sequence[tf.Tensor],
    op_name: str | None = None,
    graph: tf.Graph | None = None,
) -> None:
    # A name in bytes comes from the slow path, before the tapes have heard of the op.
    if recording is _current.recording and graph is None and isinstance(op_type, str):
        recording.take_in(op_type, list(inputs), attrs, list(outputs))


def _record_slow_op(
    record: Callable[..., None],
    op_type: str,
    inputs: Sequence[tf.Tensor],
    attrs: Sequence[Any],
    outputs: Sequence[tf.Tensor],
) -> None:
    record(op_type, inputs, attrs, outputs)
    if _current.recording is not None and tf.executing_eagerly():
        _current.recording.take_in(op_type, list(inputs), attrs, list(outputs))


# An op takes the slow path when Python must convert an input, such as a Keras variable.
_slow_op_hook = Hook(internals.slow_path, "record_gradient", _record_slow_op)


def _is_replayable(op_type: str, attrs: Sequence[Any]) -> bool:
    # A custom gradient hangs on an `Identity`, and a replay would lose it.
    if op_type in ("Identity", "IdentityN"):
        return False
    return traits.can_repeat(op_type, lambda name: dict(zip(attrs[::2], attrs[1::2])).get(name))


@functools.lru_cache(maxsize=4096)
def _read_by_gradient(op_type: str, input_count: int, output_count: int) -> tuple[bool, ...]:
    """Which inputs and outputs an op's gradient reads: those that a tape holds on to."""
    tensors = [tf.constant(np.zeros(1)) for _ in range(input_count + output_count)]
    references = list(map(weakref.ref, tensors))
    with tf.GradientTape() as tape:
        tape.watch(tensors[:input_count])
        internals.record_gradient(op_type, tensors[:input_count], (), tensors[input_count:])
    tensors.clear()
    return tuple(reference() is not None for reference in references)
