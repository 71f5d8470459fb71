"""Catches the losses that Keras layers add while a function is traced."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

Added = list[tuple[keras.Layer, tf.Tensor]]

_lock = threading.Lock()
_collecting: dict[tf.Graph, Added] = {}


@contextlib.contextmanager
def collected() -> Iterator[Added]:
    """Diverts the losses that are added in the default graph, which could not be used outside it.

    Keras has no hook for this but `StatelessScope`, which would swallow assignments too.
    """
    graph = tf.compat.v1.get_default_graph()
    with _lock:
        if not _collecting:
            keras.Layer.add_loss = _diverting(keras.Layer.add_loss)
        added = _collecting[graph] = []
    try:
        yield added
    finally:
        with _lock:
            del _collecting[graph]
            if not _collecting:
                keras.Layer.add_loss = keras.Layer.add_loss.__wrapped__


def _diverting(add_loss: Any) -> Any:
    @functools.wraps(add_loss)
    def divert(layer: keras.Layer, loss: Any) -> None:
        for term in keras.tree.flatten(loss):
            if tf.is_symbolic_tensor(term) and term.graph in _collecting:
                _collecting[term.graph].append((layer, term))
            else:
                add_loss(layer, term)

    return divert
