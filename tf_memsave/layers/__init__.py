"""Keras layers that recompute their activations in the backward pass."""

from tf_memsave.layers._recompute import Recompute
from tf_memsave.layers._recurrent import (
    GRU,
    LSTM,
    RNN,
    ConvLSTM1D,
    ConvLSTM2D,
    ConvLSTM3D,
    SimpleRNN,
)

__all__ = ["GRU", "LSTM", "RNN", "ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D", "Recompute", "SimpleRNN"]
