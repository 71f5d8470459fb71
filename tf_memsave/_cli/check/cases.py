"""The models that are trained twice: as stock Keras, and with this package."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from tf_memsave import layers
from tf_memsave._api.convert import convert

_BATCH, _WIDTH, _WORDS = 16, 128, 1024

# Takes the name of a recurrent layer with its arguments, and gives Keras' layer or ours.
MakeRecurrent = Callable[..., keras.layers.Layer]


@dataclasses.dataclass(frozen=True)
class Case:
    """One row of the table.

    Attributes:
      body: The layers between an embedding and a linear head.
      layer_options: Ours has our recurrent layers, with these options.
      convert_options: Ours is converted, with these options.
    """

    name: str
    body: Callable[[MakeRecurrent], list[keras.layers.Layer]]
    layer_options: Mapping[str, Any] | None = None
    convert_options: Mapping[str, Any] | None = None
    is_masked: bool = False
    classes: int = 8
    policy: str = "float32"
    uses_xla: bool = False
    needs_gpu: bool = False

    def model(self, steps: int, is_ours: bool) -> keras.Model:
        def recurrent(kind: str, **options: Any) -> keras.layers.Layer:
            if is_ours and self.layer_options is not None:
                return getattr(layers, kind)(_WIDTH, **options, **self.layer_options)
            return getattr(keras.layers, kind)(_WIDTH, **options)

        before = keras.config.dtype_policy()
        keras.config.set_dtype_policy(self.policy)
        try:
            embedding = keras.layers.Embedding(_WORDS, _WIDTH // 4, mask_zero=self.is_masked)
            head = keras.layers.Dense(self.classes)
            words = keras.Input([steps], _BATCH, "int32")
            model = keras.Sequential([words, embedding, *self.body(recurrent), head])
        finally:
            keras.config.set_dtype_policy(before)
        if is_ours and self.convert_options is not None:
            convert(model, **self.convert_options)
        return model

    def batch(self, model: keras.Model) -> tuple[np.ndarray, np.ndarray]:
        draw, steps = np.random.default_rng(0), model.input_shape[1]
        words = draw.integers(1, _WORDS, [_BATCH, steps], np.int32)
        if self.is_masked:
            words *= np.arange(steps) < np.linspace(1, steps, _BATCH)[:, np.newaxis]
        return words, draw.integers(0, self.classes, model.output_shape[:-1], np.int32)


class _SelfAttention(keras.layers.MultiHeadAttention):
    def build(self, shape: Any) -> None:
        super().build(shape, shape)

    def compute_output_shape(self, shape: Any) -> Any:
        return shape

    def compute_output_spec(self, x: Any, training: bool = False) -> Any:
        return keras.KerasTensor(x.shape, self.compute_dtype)

    def call(self, x: Any, training: bool = False) -> Any:
        return x + super().call(x, x, training=training, use_causal_mask=True)


def _lstm(recurrent: MakeRecurrent) -> list[keras.layers.Layer]:
    return [recurrent("LSTM")]


def _two_lstms(recurrent: MakeRecurrent) -> list[keras.layers.Layer]:
    return [recurrent("LSTM", return_sequences=True) for _ in range(2)]


def _two_way_gru(recurrent: MakeRecurrent) -> list[keras.layers.Layer]:
    return [keras.layers.Bidirectional(recurrent("GRU", return_sequences=True))]


def _dense(recurrent: MakeRecurrent) -> list[keras.layers.Layer]:
    return [keras.layers.Dense(_WIDTH, "tanh") for _ in range(12)]


def _attention(recurrent: MakeRecurrent) -> list[keras.layers.Layer]:
    return [_SelfAttention(1, _WIDTH // 4, dropout=0.1, seed=0)]


CASES = (
    Case("LSTM", _lstm, {}),
    Case("LSTM, mixed_float16", _lstm, {}, policy="mixed_float16", needs_gpu=True),
    Case("LSTM, memory_budget=10%", _lstm, {"memory_budget": "10%"}),
    Case("LSTM, swap_memory", _lstm, {"swap_memory": True}, is_masked=True, needs_gpu=True),
    Case("Bidirectional GRU, masked", _two_way_gru, {}, is_masked=True),
    Case("SimpleRNN", lambda recurrent: [recurrent("SimpleRNN")], {}),
    Case("convert: language model", _two_lstms, convert_options={}, classes=_WORDS),
    Case("convert: attention, dropout", _attention, convert_options={}),
    Case("convert: memory_budget=60%", _dense, convert_options={"memory_budget": "60%"}),
    Case("convert: jit_compile", _dense, convert_options={}, uses_xla=True),
)
