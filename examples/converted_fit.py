"""A deep residual network that `convert` trains through `fit` in a fraction of the memory.

python -m examples.converted_fit --memory_budget=10%
"""

import keras
import numpy as np
from absl import app, flags

import tf_memsave as ms

_BLOCKS = flags.DEFINE_integer("blocks", 32, "Residual blocks.", lower_bound=1)
_BATCH_SIZE = flags.DEFINE_integer("batch_size", 4096, "Points in a batch.", lower_bound=1)
_EPOCHS = flags.DEFINE_integer("epochs", 5, "Passes over eight batches.", lower_bound=1)
_MEMORY_BUDGET = flags.DEFINE_string("memory_budget", None, "Such as 16MiB or 10%.")

_WIDTH = 64


def spirals(count):
    """Points on two interleaved spirals, and which of them each lies on."""
    random = np.random.default_rng(0)
    labels, radii = random.integers(2, size=(count, 1)), random.uniform(0.1, 1, (count, 1))
    angles = 3 * np.pi * radii + np.pi * labels
    points = radii * np.hstack([np.cos(angles), np.sin(angles)])
    return points.astype("float32"), labels.astype("float32")


def residual_network(blocks):
    points = keras.Input((2,))
    x = keras.layers.Dense(_WIDTH)(points)
    for _ in range(blocks):
        hidden = keras.layers.Dense(_WIDTH, activation="relu")(x)
        x = x + keras.layers.Dense(_WIDTH, kernel_initializer="zeros")(hidden)
    return keras.Model(points, keras.layers.Dense(1, activation="sigmoid")(x))


def main(argv):
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    keras.utils.set_random_seed(0)
    batch_size = _BATCH_SIZE.value
    points, labels = spirals(8 * batch_size)
    model = residual_network(_BLOCKS.value)
    model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
    try:
        ms.convert(model, memory_budget=_MEMORY_BUDGET.value)
        report = ms.inspect(model.train_step, args=((points[:batch_size], labels[:batch_size]),))
    except ValueError as error:
        raise app.UsageError(str(error)) from None
    print(report, end="\n\n")
    model.fit(points, labels, batch_size=batch_size, epochs=_EPOCHS.value, verbose=2)


if __name__ == "__main__":
    app.run(main)
