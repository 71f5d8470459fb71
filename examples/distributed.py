"""Trains a checkpointed LSTM on several devices, or on several machines.

    python -m examples.distributed                  # every GPU, or two logical CPUs

For several machines, run it on each, with its own index in TF_CONFIG:

    {"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}

Nothing about the layer changes. A memory budget applies to each replica.
"""

import os

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags

import tf_memsave as ms

_STEPS = flags.DEFINE_integer("steps", 20, "Training steps.", lower_bound=1)
_LENGTH = flags.DEFINE_integer("length", 500, "Time steps in a sequence.", lower_bound=1)
_BATCH = flags.DEFINE_integer("batch_size", 32, "Sequences over all replicas.", lower_bound=1)
_UNITS = flags.DEFINE_integer("units", 64, "The width of the LSTM.", lower_bound=1)
_BUDGET = flags.DEFINE_string("memory_budget", "16MiB", "For each replica's LSTM.")


def choose_strategy() -> tf.distribute.Strategy:
    if "TF_CONFIG" in os.environ:
        return tf.distribute.MultiWorkerMirroredStrategy()
    if tf.config.list_physical_devices("GPU"):
        return tf.distribute.MirroredStrategy()
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def noisy_waves() -> tf.data.Dataset:
    """Sine waves, each labelled with its frequency."""
    draw = np.random.default_rng(0)
    count = _STEPS.value * _BATCH.value
    frequency = draw.uniform(0.1, 1, [count, 1])
    waves = np.sin(frequency * np.arange(_LENGTH.value)) + draw.normal(
        0, 0.1, [count, _LENGTH.value]
    )
    pairs = waves[..., None].astype("float32"), frequency.astype("float32")
    return tf.data.Dataset.from_tensor_slices(pairs).batch(_BATCH.value)


def main(_: list[str]) -> None:
    strategy = choose_strategy()
    with strategy.scope():
        model = keras.Sequential(
            [ms.layers.LSTM(_UNITS.value, memory_budget=_BUDGET.value), keras.layers.Dense(1)]
        )
        model.build((None, _LENGTH.value, 1))
        optimizer = keras.optimizers.Adam(0.01)
        optimizer.build(model.trainable_weights)

    def replica_step(waves: tf.Tensor, frequency: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((model(waves, training=True) - frequency) ** 2) / _BATCH.value
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    @tf.function
    def train_step(batch: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        return strategy.reduce("sum", strategy.run(replica_step, batch), axis=None)

    for step, batch in enumerate(strategy.experimental_distribute_dataset(noisy_waves()), 1):
        print(
            f"step {step}: loss {train_step(batch):.4f} on {strategy.num_replicas_in_sync} replicas"
        )


if __name__ == "__main__":
    app.run(main)
