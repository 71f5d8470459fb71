"""Catches the losses that Keras layers add while a function is traced."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_memsave._replay.hooks import Hook

Added = list[tuple[keras.Layer, tf.Tensor]]

_collecting: dict[tf.Graph, Added] = {}


def _divert(add_loss: Callable[..., None], layer: keras.Layer, loss: Any) -> None:
    for term in keras.tree.flatten(loss):
        if tf.is_symbolic_tensor(term) and term.graph in _collecting:
            _collecting[term.graph].append((layer, term))
        else:
            add_loss(layer, term)


# Keras' own way to collect losses, `StatelessScope`, would swallow assignments too.
_hook = Hook(keras.Layer, "add_loss", _divert)


@contextlib.contextmanager
def collected() -> Iterator[Added]:
    """Diverts the losses that are added in the default graph, which are no use outside it."""
    graph = tf.compat.v1.get_default_graph()
    _collecting[graph] = []
    try:
        with _hook:
            yield _collecting[graph]
    finally:
        del _collecting[graph]
