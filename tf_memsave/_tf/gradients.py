"""Custom gradients that die with their graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tf_memsave._tf import internals

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices | None

_REMOVABLE = ("Identity", "Reshape", "Cast")


def is_differentiable(dtype: tf.DType) -> bool:
    return dtype.is_floating or dtype.is_complex


def sum_dtype(dtype: tf.DType) -> tf.DType:
    """Half precision loses small terms of a long sum."""
    return tf.float32 if dtype in (tf.float16, tf.bfloat16) else dtype


def as_list(gradients: Gradient | Sequence[Gradient]) -> list[Gradient]:
    """The results of a gradient function, which may return a single one bare."""
    return list(gradients) if isinstance(gradients, (list, tuple)) else [gradients]


def by_itself(gradient: Any) -> Any:
    """`gradient`, from an op that has no other output and that Grappler does not remove.

    oneDNN merges a BiasAddGrad and a Conv2DBackpropFilter that read the same op, even if they read
    different outputs of it. The bias would then get the gradient of another layer's.
    """
    if not tf.is_symbolic_tensor(gradient) or gradient.shape.rank not in (4, None):
        return gradient
    source = gradient.op
    while len(source.outputs) == 1 and source.type in _REMOVABLE:
        source = source.inputs[0].op
    if len(source.outputs) == 1:
        return gradient
    with tf.device(gradient.device):
        return tf.ensure_shape(gradient, gradient.shape)


@internals.skip_autograph
def with_gradient(
    outputs: Sequence[tf.Tensor],
    inputs: Sequence[tf.Tensor],
    backward: Callable[[list[Any], list[bool]], Sequence[Gradient]],
) -> list[tf.Tensor]:
    """Returns `outputs`, whose gradients `backward` alone turns into those of `inputs`.

    `backward` gets the outputs' gradients and, for each input, whether its gradient may be used.
    A tape passes None for an unused output; `tf.gradients` passes zeros.

    `tf.custom_gradient` would do, but at each trace it adds its closure to a global registry.
    """
    count = len(outputs)
    with internals.stop_recording():
        if tf.executing_eagerly():
            results = [tf.raw_ops.Identity(input=output) for output in outputs]
        else:
            # `tf.gradients` follows edges, so the inputs must feed the op that has the gradient.
            results = tf.identity_n([*outputs, *inputs])[:count]
            for output, result in zip(outputs, results):
                internals.copy_handle_data(output, result)
    return set_gradient(results, inputs, range(count, count + len(inputs)), backward)


def set_gradient(
    results: list[tf.Tensor],
    inputs: Sequence[tf.Tensor],
    positions: Sequence[int],
    backward: Callable[[list[Any], list[bool]], Sequence[Gradient]],
) -> list[tf.Tensor]:
    """`with_gradient` for the `results` of one new op, which reads `inputs` at `positions`."""

    def guarded(given: list[Any], wanted: list[bool]) -> list[Gradient]:
        return [*map(by_itself, backward(given, wanted))]

    def symbolic(op: tf.Operation, *gradients: Gradient) -> list[Gradient]:
        given = [None if isinstance(gradients[i], list) else gradients[i] for i in indices]
        found = dict(zip(positions, guarded(given, [True] * len(positions))))
        return [found.get(position) for position in range(len(op.inputs))]

    if not tf.executing_eagerly():
        indices = [result.value_index for result in results]
        internals.override_gradient(results[0].op, symbolic)
    _record(results, list(inputs), guarded)
    return results


def _record(
    outputs: list[tf.Tensor], inputs: list[tf.Tensor], backward: Callable[..., Sequence[Gradient]]
) -> None:
    if internals.has_tangents(inputs):  # Forward mode transposes the whole of `backward`.
        everything = [True] * len(inputs)
        internals.record_operation(
            "CustomGradient", outputs, inputs, lambda *given: backward(list(given), everything)
        )
        return
    wanted = [internals.is_watched([tensor]) for tensor in inputs]
    if not any(wanted):
        return
    # A tape makes up zeros for the unused outputs of an entry. So each output has an entry of its
    # own, which leads to a token, and the token's entry runs once they have all had their turn.
    arrived: dict[int, Gradient] = {}
    count = len(outputs)

    def collect(position: int, gradient: Gradient) -> list[tf.Tensor]:
        arrived[position] = gradient
        return [tf.zeros([])]

    def finish(_: tf.Tensor) -> Sequence[Gradient]:
        return backward([arrived.pop(i, None) for i in range(count)], wanted)

    with internals.stop_recording():
        token = tf.raw_ops.Identity(input=0.0)
    internals.record_operation("CustomGradient", [token], inputs, finish)
    for position, output in enumerate(outputs):
        entry = functools.partial(collect, position)
        internals.record_operation("CustomGradient", [output], [token], entry)
