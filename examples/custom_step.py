"""A custom training step on a stock 2-layer LSTM, checkpointed by one decorator.

python -m examples.custom_step                     # a dynamic loop
python -m examples.custom_step --unroll --steps=64  # a static, unrolled graph
"""

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags

import tf_memsave as ms

_STEPS = flags.DEFINE_integer("steps", 512, "The length of a sequence.", lower_bound=1)
_BATCH_SIZE = flags.DEFINE_integer("batch_size", 32, "Sequences in a batch.", lower_bound=1)
_UNITS = flags.DEFINE_integer("units", 128, "The width of each LSTM.", lower_bound=1)
_UPDATES = flags.DEFINE_integer("updates", 30, "How many batches to train on.", lower_bound=1)
_UNROLL = flags.DEFINE_bool("unroll", False, "Unroll the LSTMs into a static graph.")


def noisy_waves(random, batch_size, steps):
    """Sine waves under noise, and the frequency of each."""
    frequencies = random.uniform(0.1, 1.0, (batch_size, 1))
    waves = np.sin(frequencies * np.arange(steps)) + random.normal(0, 0.1, (batch_size, steps))
    return tf.constant(waves[..., None], tf.float32), tf.constant(frequencies, tf.float32)


def main(argv):
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((_STEPS.value, 1)),
            keras.layers.LSTM(_UNITS.value, return_sequences=True, unroll=_UNROLL.value),
            keras.layers.LSTM(_UNITS.value, unroll=_UNROLL.value),
            keras.layers.Dense(1),
        ]
    )
    optimizer = keras.optimizers.Adam(3e-3)
    optimizer.build(model.trainable_weights)

    @tf.function
    @ms.checkpoint_gradients
    def train_step(waves, frequencies):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(waves, training=True) - frequencies))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    random = np.random.default_rng(0)
    batches = [noisy_waves(random, _BATCH_SIZE.value, _STEPS.value) for _ in range(_UPDATES.value)]
    print(ms.inspect(train_step, args=batches[0]), end="\n\n")
    for update, batch in enumerate(batches, start=1):
        print(f"update {update}: loss {train_step(*batch):.4f}")


if __name__ == "__main__":
    app.run(main)
