"""The inputs and weights of the 2-layer LSTM, the same for every framework."""

import numpy as np

FEATURES, UNITS = 64, 256


def inputs(batch, steps):
    return np.random.default_rng(0).standard_normal((batch, steps, FEATURES), np.float32)


def weights():
    """Kernel, recurrent kernel and bias of each layer in turn, in Keras' layout."""
    rng = np.random.default_rng(1)
    unit_forget_bias = np.repeat([0, 1, 0, 0], UNITS)
    arrays = []
    for width in (FEATURES, UNITS):
        arrays += [rng.uniform(-0.06, 0.06, (rows, 4 * UNITS)) for rows in (width, UNITS)]
        arrays.append(unit_forget_bias)
    return [array.astype(np.float32) for array in arrays]
