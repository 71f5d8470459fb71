"""`layer_span.forward` and `layer_span.backward`, each as one native op, and `write_span`.

The first two give float32, also where they round to bfloat16.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_memsave._kernels.cells import steps
from tf_memsave._kernels.cells.steps import CellConfig
from tf_memsave._kernels.native import library
from tf_memsave._loops.kernel import Span
from tf_memsave._tf.aliases import Index, Tensors

NAMES = FORWARD, BACKWARD, WRITE = "MemsaveCellForward", "MemsaveCellBackward", "MemsaveWriteSpan"
CELL_NAMES: dict[type[steps.Cell], str] = {
    steps.SimpleCell: "simple",
    steps.LSTMCell: "lstm",
    steps.GRUCell: "gru",
    steps.ResetBeforeGRUCell: "reset_before_gru",
}


def forward(
    config: CellConfig, constants: Tensors, state: Tensors, span: Span, saves: bool, **how: Any
) -> tuple[Tensors, tf.Tensor, Tensors]:
    """`how` may give other `instructions` or `threads` than the best."""
    states = len(state)
    results = library.require().ops.MemsaveCellForward(
        **_arguments(config, constants, state, span) | how,
        saves=saves,
        output_count=states + 1 + saves * config.kind.saved,
    )
    span_shape = span.xs[0].shape[:1].concatenate(state[0].shape)
    _set_shapes(results, [value.shape for value in state] + [span_shape] * len(results[states:]))
    return results[:states], results[states], results[states + 1 :]


def backward(
    config: CellConfig,
    constants: Tensors,
    span: Span,
    reserve: Tensors,
    d_state: Tensors,
    d_hs: tf.Tensor | None,
    wants_input: bool,
    wants_weights: bool,
    totals: Sequence[tf.Tensor] = (),
    **how: Any,
) -> tuple[Tensors, tf.Tensor | None, Tensors]:
    """The gradients of the weights are added to their `totals`, in place where it can be."""
    states = len(d_state)
    like = [*d_state, *span.xs[:wants_input], *constants[: wants_weights * config.weight_count]]
    results = library.require().ops.MemsaveCellBackward(
        **_arguments(config, constants, d_state, span) | how,
        reserve=_floats(reserve),
        d_hs=_floats([] if d_hs is None else [d_hs]),
        totals=totals,
        wants_input=wants_input,
        wants_weights=wants_weights,
        output_count=len(like),
    )
    _set_shapes(results, [value.shape for value in like])
    d_x = results[states] if wants_input else None
    return results[:states], d_x, results[states + wants_input :]


def write_span(
    values: tf.Tensor, start: Index, count: Index, backwards: bool, sequence: tf.Tensor
) -> tf.Tensor:
    """A `SpanWriter` for sequences of vectors in float32 or bfloat16."""
    result = library.require().ops.MemsaveWriteSpan(
        values=values, start=start, count=count, backwards=backwards, sequence=sequence
    )
    result.set_shape(sequence.shape)
    return result


def _arguments(
    config: CellConfig, constants: Tensors, state: Tensors, span: Span
) -> dict[str, Any]:
    constants = _floats(constants)
    # An initial state of one row gives dropout masks of one row.
    for i in range(config.weight_count, config.constant_count):
        shape = [tf.shape(span.xs[0])[1], tf.shape(constants[i])[-1]]
        constants[i] = tf.broadcast_to(constants[i], shape)
    return {
        "x": _floats(span.xs[:1])[0],
        "mask": span.xs[1:],
        "count": span.count,
        "state": _floats(state),
        "constants": constants,
        "cell": CELL_NAMES[config.kind],
        "activation": config.activation.name,
        "gate_activation": config.gate_activation.name,
        "is_bfloat16": config.dtype == tf.bfloat16,
        "use_bias": bool(config.use_bias),
        "input_masks": config.input_masks,
        "recurrent_masks": config.recurrent_masks,
        **library.settings(),
    }


def _floats(tensors: Tensors) -> Tensors:
    return [tf.cast(x, tf.float32) for x in tensors]


def _set_shapes(results: Tensors, shapes: list[tf.TensorShape]) -> None:
    for result, shape in zip(results, shapes, strict=True):
        result.set_shape(shape)
