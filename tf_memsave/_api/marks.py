"""`mark`: names a tensor as one to keep."""

from typing import TypeVar

import keras
import tensorflow as tf

from tf_memsave._tf import internals
from tf_memsave._trace import tracing

T = TypeVar("T")


@internals.skip_autograph
def mark(tensor: T, name: str | None = None) -> T:
    """Marks a tensor, or a nest of them, as a checkpoint, and returns it unchanged.

    A step decorated with `checkpoints="marked"`, or with a list that holds `name`, keeps the
    tensor and recomputes what lies between marks. Anywhere else a mark does nothing.

    >>> h = tf.ones([2, 3])
    >>> ms.mark(h, name="block3") is h
    True

    Args:
      tensor: What to keep.
      name: Lets `checkpoints=[...]` choose among marks. Many marks may share one.
    """
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name={name!r} is not a string. Give a string, or leave it out.")
    leaves = tf.nest.flatten(tensor, expand_composites=True)
    if any(isinstance(leaf, keras.KerasTensor) for leaf in leaves):
        raise TypeError(
            "tensor is a symbolic KerasTensor, which a training step never sees. Call `mark` in "
            "the `call` of a layer, or in the step itself."
        )
    if (trace := tracing.current()) is not None:
        trace.note_mark([leaf for leaf in leaves if tf.is_symbolic_tensor(leaf)], name)
    return tensor
