"""How far memory drifts while a stateful custom cell trains with truncated backpropagation."""

import itertools

import keras
import numpy as np
import tensorflow as tf

import tf_memsave as ms
from benchmarks.workloads.recurrent import NormalisedLSTMCell
from tf_memsave._measuring import host

BATCH, WORDS, UNITS = 8, 100, 32


def drift(mode, varying_length=False, steps=5000, warm_up=100, longest=128, variant="ours"):
    """The most that resident memory, read between steps, exceeds its value after the warm-up.

    Args:
        mode: "eager", "graph" or "fit".
        varying_length: Every step has another length than the one before, up to `longest`. The
            warm-up meets only its halves, quarters and so on, which compiles the loop for each
            power of two. Whatever is kept for each further length shows as drift.
        variant: "ours", or "stock" for Keras' own RNN.
    """
    lengths = [16] * (warm_up + steps)
    if varying_length:
        early = itertools.cycle([longest >> halvings for halvings in range(longest.bit_length())])
        later = itertools.cycle(np.random.default_rng(0).permutation(longest) + 1)
        lengths = [*itertools.islice(early, warm_up), *itertools.islice(later, steps)]
    read_at = set(np.linspace(warm_up, warm_up + steps, 11, dtype=int))
    readings = []

    def after_step(index, logs=None):
        if index + 1 in read_at:
            host.release_freed_memory()
            readings.append(host.resident_bytes())

    train = {"eager": _loop, "graph": _traced_loop, "fit": _fit}[mode]
    train(build_model(variant), _batches(lengths), after_step)
    return {"drift_mib": (max(readings) - readings[0]) / 2**20}


def build_model(variant):
    layers = {"ours": ms.layers, "stock": keras.layers}[variant]
    model = keras.Sequential(
        [
            keras.Input([None], batch_size=BATCH, dtype="int32"),
            keras.layers.Embedding(WORDS, UNITS),
            layers.RNN(NormalisedLSTMCell(UNITS), return_sequences=True, stateful=True),
            keras.layers.Dense(WORDS),
        ]
    )
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def _batches(lengths):
    def batch(length):
        words = tf.random.uniform([BATCH, length + 1], maxval=WORDS, dtype=tf.int32)
        return words[:, :-1], words[:, 1:]

    return tf.data.Dataset.from_tensor_slices(np.array(lengths, np.int32)).map(batch)


def _loop(model, batches, after_step, wrap=lambda step: step):
    @wrap
    def step(inputs, labels):
        with tf.GradientTape() as tape:
            loss = model.loss(labels, model(inputs, training=True))
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    for index, batch in enumerate(batches):
        step(*batch)
        after_step(index)


def _traced_loop(model, batches, after_step):
    _loop(model, batches, after_step, tf.function(input_signature=batches.element_spec))


def _fit(model, batches, after_step):
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=after_step)
    model.fit(batches, callbacks=[callback], shuffle=False, verbose=0)
