"""Trains on an endless stream of text with truncated backpropagation, in memory that stays flat.

python -m examples.streaming
python -m examples.streaming --text book.txt --steps 5000 --vary_window
"""

import itertools

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags

import tf_memsave as ms
from examples import text_files

TEXT = flags.DEFINE_string("text", None, "A text file; by default, Python's language reference.")
ENCODING = flags.DEFINE_string("encoding", None, "The file's encoding, if it is not Unicode.")
STEPS = flags.DEFINE_integer("steps", 1000, "Training steps.", lower_bound=1)
BATCH = flags.DEFINE_integer("batch", 16, "Places at which the text is read.", lower_bound=1)
WINDOW = flags.DEFINE_integer("window", 64, "Characters that a step reads.", lower_bound=1)
VARY_WINDOW = flags.DEFINE_bool("vary_window", False, "Draw a new length, up to that, every step.")
UNITS = flags.DEFINE_integer("units", 128, "The size of the cell's state.", lower_bound=1)
REPORT_EVERY = flags.DEFINE_integer("report_every", 100, "Steps between reports.", lower_bound=1)


class MinimalGatedCell(keras.layers.Layer):
    """Zhou et al. (2016), "Minimal Gated Unit for Recurrent Neural Networks"."""

    def __init__(self, units, **kwargs):
        super().__init__(**kwargs)
        self.state_size = units
        self.gate = keras.layers.Dense(units, "sigmoid")
        self.candidate = keras.layers.Dense(units, "tanh")

    def build(self, input_shape):
        for layer in self.gate, self.candidate:
            layer.build((None, input_shape[-1] + self.state_size))

    def call(self, inputs, states):
        (state,) = states
        gate = self.gate(tf.concat([inputs, state], axis=-1))
        state += gate * (self.candidate(tf.concat([inputs, gate * state], axis=-1)) - state)
        return state, [state]


def build_model(characters, batch, units):
    return keras.Sequential(
        [
            keras.Input([None], batch_size=batch, dtype="int32"),
            keras.layers.Embedding(characters, 32),
            # The state is carried from one window to the next as a value, without its history.
            ms.layers.RNN(MinimalGatedCell(units), return_sequences=True, stateful=True),
            keras.layers.Dense(characters),
        ]
    )


def windows(codes, batch, lengths):
    """Inputs and labels whose rows each go on where they stopped, round and round the text."""
    starts = np.arange(batch)[:, None] * len(codes) // batch
    for length in lengths:
        window = codes.take(starts + np.arange(length + 1), mode="wrap")
        yield window[:, :-1], window[:, 1:]
        starts = (starts + length) % len(codes)


def main(argv):
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}. Give the file as --text.")
    try:
        text = text_files.read_text(TEXT.value, ENCODING.value)
    except ValueError as error:
        raise app.UsageError(str(error)) from None
    alphabet, codes = np.unique(list(text), return_inverse=True)
    model = build_model(len(alphabet), BATCH.value, UNITS.value)
    optimizer = keras.optimizers.Adam(3e-3, global_clipnorm=1.0)
    cross_entropy = ms.losses.LinearCrossEntropy()

    # None for the length, so that one graph serves every window.
    @tf.function(input_signature=[tf.TensorSpec([BATCH.value, None], tf.int32)] * 2)
    def train_step(inputs, labels):
        with tf.GradientTape() as tape:
            loss = cross_entropy(labels, model(inputs, training=True))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    lengths = itertools.repeat(WINDOW.value, STEPS.value)
    if VARY_WINDOW.value:
        lengths = (np.random.randint(longest) + 1 for longest in lengths)
    monitor, recent = ms.callbacks.MemoryMonitor(), keras.metrics.Mean()
    for step, batch in enumerate(windows(codes.astype(np.int32), BATCH.value, lengths), start=1):
        recent.update_state(train_step(*batch))
        peak = monitor.update()["peak_memory_mib"]
        if step % REPORT_EVERY.value == 0 or step == STEPS.value:
            print(f"step {step}: loss {recent.result():.3f}, peak memory {peak:.1f} MiB")
            recent.reset_state()


if __name__ == "__main__":
    app.run(main)
