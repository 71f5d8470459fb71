"""Trains a case's two models for one step from the same weights, and compares them."""

import dataclasses

import keras
import numpy as np
import tensorflow as tf

from tf_memsave._cli.check.cases import Case
from tf_memsave._measuring.measure import Measurement, measure

# The weights' changes stand for the gradients. At this rate, rounding the weights hides none.
_LEARNING_RATE = 2.0**10
# Keras' own first scale would overflow float16, and the step would be skipped.
_LOSS_SCALE = 2.0**8
_TOLERANCES = {"float32": 1e-3, "mixed_float16": 3e-2}


@dataclasses.dataclass(frozen=True)
class Comparison:
    """`difference` is the largest relative one, of the loss or of any weight's gradient."""

    difference: float
    tolerance: float
    stock: Measurement
    ours: Measurement

    @property
    def agrees(self) -> bool:
        return self.difference <= self.tolerance


def compare(case: Case, steps: int) -> Comparison:
    stock, ours = (case.model(steps, is_ours) for is_ours in (False, True))
    ours.set_weights(stock.get_weights())
    batch = tuple(map(tf.constant, case.batch(stock)))
    used_tf32 = tf.config.experimental.tensor_float_32_execution_enabled()
    # TensorFloat-32 keeps three digits, which would hide a small error.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        expected, found = (_first_step(case, model, batch) for model in (stock, ours))
        measurements = [measure(model.train_on_batch, batch) for model in (stock, ours)]
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(used_tf32)
    return Comparison(_difference(expected, found), _TOLERANCES[case.policy], *measurements)


def _first_step(case: Case, model: keras.Model, batch: tuple[tf.Tensor, ...]) -> list[np.ndarray]:
    """The loss and each weight's change. Afterwards the model is as before, and stays so."""
    optimizer = plain = keras.optimizers.SGD(_LEARNING_RATE)
    if case.policy == "mixed_float16":
        optimizer = keras.optimizers.LossScaleOptimizer(plain, initial_scale=_LOSS_SCALE)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, jit_compile=case.uses_xla)
    before = model.get_weights()
    value = np.asarray(model.train_on_batch(*batch))
    changes = [new - old for new, old in zip(model.get_weights(), before)]
    model.set_weights(before)
    plain.learning_rate = 0.0
    return [value, *changes]


def _difference(expected: list[np.ndarray], found: list[np.ndarray]) -> float:
    """NaN if either side has one, or if the stock step changed nothing."""
    sizes = np.array([np.linalg.norm(x) for x in expected])
    errors = np.array([np.linalg.norm(a - b) for a, b in zip(expected, found, strict=True)])
    if not sizes[1:].any():
        return float("nan")
    # A gradient that is zero in theory, as that of attention's key bias, is only rounding noise.
    sizes[1:] = np.maximum(sizes[1:], 1e-3 * sizes[1:].max())
    return float(np.max(errors / sizes))
