"""Follows noise to the dropout mask that is made of it, which is smaller to keep."""

from collections.abc import Callable, Container

import tensorflow as tf

from tf_memsave._ops import traits
from tf_memsave._ops.record import Trait


def after_draw(
    draw: tf.Operation,
    live: Container[tf.Operation],
    is_fixed: Callable[[tf.Tensor], bool] = lambda scalar: True,
) -> list[tf.Operation]:
    """The pointwise ops that alone read what `draw` gives, one after the other, up to a bool."""
    chain = [draw]
    while chain[-1].outputs and (noise := chain[-1].outputs[0]).dtype != tf.bool:
        readers = [op for op in noise.consumers() if op in live]
        if len(readers) != 1 or not traits.has(readers[0], Trait.POINTWISE):
            break
        others = (x for x in readers[0].inputs if x is not noise)
        is_wider = readers[0].outputs[0].dtype.size > noise.dtype.size
        if is_wider or not all(x.shape.rank == 0 and is_fixed(x) for x in others):
            break
        chain += readers
    return chain[1:]
