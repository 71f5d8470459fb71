"""Every private TensorFlow or Keras symbol that the package uses."""

from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.python.eager import context, record
from tensorflow.python.ops import control_flow_util
from tensorflow.python.saved_model import save_context
from tensorflow.python.util import nest

try:
    from keras.src.backend.common.autocast_scope import AutocastScope as AutocastScope
except ImportError:  # Where older Keras has it.
    from keras.src.backend.common.variables import AutocastScope as AutocastScope

dynamic_update_slice = gen_xla_ops.xla_dynamic_update_slice
in_save_context = save_context.in_save_context
should_record_backprop = record.should_record_backprop
could_possibly_record = record.could_possibly_record
stop_recording = record.stop_recording


def in_xla_context() -> bool:
    return not tf.executing_eagerly() and control_flow_util.GraphOrParentsInXlaContext(
        tf.compat.v1.get_default_graph()
    )


def eager_device() -> str:
    return context.context().device_name


def takes_training(layer: Any) -> bool:
    return layer._call_has_training_arg


def with_paths(structure: Any) -> list[tuple[tuple[Any, ...], Any]]:
    return nest.flatten_with_tuple_paths(structure)


def reset_dropout_masks(layer: Any) -> None:
    layer._maybe_reset_dropout_masks(layer.cell)
