"""Runs any cell on the loop engine, by tracing its step."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_memsave._kernels.cells import conv_lstm
from tf_memsave._kernels.function.traced_step import (
    TracedStep,
    checked_carry,
    step_specs,
)
from tf_memsave._kernels.scripts.kernel import scripted
from tf_memsave._loops.sweeps.timeline import Order, first_slices
from tf_memsave._program.program import trace
from tf_memsave._program.rehearsal import rehearse
from tf_memsave._program.rule import specs_of
from tf_memsave._tf import internals
from tf_memsave._tf.aliases import Tensors
from tf_memsave._tf.shapes import dimensions
from tf_memsave.layers._call import RecurrentCall, Results, where_rows, with_rows_of


class FirstCall(NamedTuple):
    """Tensors like the cell's results and, in eager mode, a transcript of what the cell did."""

    zero_output: Any
    new_state: Any
    transcript: Hashable | None = None


class TracedCell:
    """Making one adds no op that runs, so a cell that cannot be traced leaves nothing behind."""

    def __init__(self, call: RecurrentCall, first: FirstCall) -> None:
        self._call, self._zero_output = call, first.zero_output
        self._xs = [call.sequences] + ([] if call.mask is None else [call.mask])
        carry = [*call.state, *keras.tree.flatten(first.zero_output)]
        rehearsed = None if first.transcript is None else (call.layer, first.transcript)
        specs = step_specs(self._xs, call.order)
        self._traced = TracedStep(self._step, carry, specs, call.name, rehearsed)

    def run(self) -> Results:
        call, count = self._call, len(self._call.state)
        kernel = scripted(self._traced.kernel)
        setting = call.steps, call.order, call.options, call.layer.unroll
        carry, ys = self._traced.scan(self._xs, *setting, kernel=kernel, is_layer=True)
        last_output = keras.tree.pack_sequence_as(self._zero_output, carry[count:])
        return Results(last_output, ys, carry[:count])

    def _step(self, carry: Tensors, x: Tensors) -> tuple[Tensors, Tensors]:
        call, layer, count = self._call, self._call.layer, len(self._call.state)
        state, last_outputs = carry[:count], carry[count:]
        output, new_state = _call_cell(call, x[0], state)
        outputs, new_state = keras.tree.flatten(output), _flat_state(call, new_state)
        if call.mask is not None:
            hidden = map(tf.zeros_like, outputs) if layer.zero_output_for_mask else last_outputs
            outputs = [where_rows(x[1], new, old) for new, old in zip(outputs, hidden)]
            new_state = [where_rows(x[1], new, old) for new, old in zip(new_state, state)]
        new_carry = checked_carry([*new_state, *outputs], carry, f"The cell of {call.name}")
        return new_carry, outputs if layer.return_sequences else []


def call_cell_first(call: RecurrentCall) -> FirstCall:
    """Keras' rolled loop makes this extra call too, and a cell's seeds and counters move with it.

    It takes the slice at time 0 even if the layer goes backwards.
    """
    layer, [first] = call.layer, first_slices(Order(axis=1), [call.sequences])
    if layer.unroll:
        return _traced_first_call(call, first)

    def first_step(x: tf.Tensor, *state: tf.Tensor) -> Any:
        return _call_cell(call, x, list(state))

    if not tf.executing_eagerly() or tf.distribute.has_strategy():
        call.first_result, transcript = first_step(first, *call.state), None
    else:
        call.first_result, transcript = rehearse(first_step, [first, *call.state])
    flags = layer.return_sequences, layer.zero_output_for_mask, len(layer.losses)
    key = None if transcript is None else (transcript, flags, internals.eager_device())
    output, new_state = call.first_result
    return FirstCall(keras.tree.map_structure(tf.zeros_like, output), new_state, key)


def broadcast_state(call: RecurrentCall, first: FirstCall) -> None:
    """Repeats a state of one row, if the cell returns it with more."""
    likes = map(tf.convert_to_tensor, _flat_state(call, first.new_state))
    call.state = [*map(with_rows_of, likes, call.state)]


def _call_cell(call: RecurrentCall, x: tf.Tensor, state: Tensors) -> tuple[Any, Any]:
    if conv_lstm.applies_to(call.layer.cell, call.training):
        return conv_lstm.step(call.layer.cell, x, state, call.training)
    return call.run_cell(x, tuple(call.nested(state)))


def _flat_state(call: RecurrentCall, new_state: Any) -> Tensors:
    flat = keras.tree.flatten(new_state)
    if len(flat) != len(call.state):
        raise ValueError(
            f"The cell of {call.name} took {len(call.state)} states and returned {len(flat)}. "
            "Return one for each entry of its state_size."
        )
    return flat


def _traced_first_call(call: RecurrentCall, first: tf.Tensor) -> FirstCall:
    """From a trace alone: Keras' unrolled loop makes no extra call."""
    results: list[Any] = []

    @tf.autograph.experimental.do_not_convert
    def note_result(args: Tensors) -> Tensors:
        results.append(_call_cell(call, args[0], args[1:]))
        return []

    trace(note_result, specs_of([first, *call.state]), call.name)
    batch, (output, new_state) = dimensions(first)[0], results[-1]
    zeros = keras.tree.map_structure(lambda y: tf.zeros([batch, *y.shape[1:]], y.dtype), output)
    batched = [
        call.sequences if tf.is_tensor(new) and new.shape[:1].as_list() == [first.shape[0]] else old
        for old, new in zip(call.state, _flat_state(call, new_state))
    ]
    return FirstCall(zeros, batched)
