"""The private TensorFlow and Keras symbols that the losses and callbacks need."""

from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.eager.polymorphic_function import tracing_compilation

could_possibly_record = record.could_possibly_record


def get_keras_mask(tensor: Any) -> tf.Tensor | None:
    return getattr(tensor, "_keras_mask", None)


def seconds_spent_tracing() -> float:
    """The time that all `tf.function`s of this process have taken to build their graphs."""
    return tracing_compilation._graph_building_time_counter.get_cell().value() / 1e6
