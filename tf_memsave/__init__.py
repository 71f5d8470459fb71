"""Train long sequences and deep models in a fraction of the memory."""

from tf_memsave import callbacks, layers, losses, probability
from tf_memsave._convert import convert
from tf_memsave._decorator import checkpoint_gradients
from tf_memsave._graph.marks import mark
from tf_memsave._inspect import inspect
from tf_memsave._loops.scan import scan
from tf_memsave._loops.while_loop import while_loop
from tf_memsave._measuring.measure import measure
from tf_memsave._replay.recompute import recompute

__all__ = [
    "callbacks",
    "checkpoint_gradients",
    "convert",
    "inspect",
    "layers",
    "losses",
    "mark",
    "measure",
    "probability",
    "recompute",
    "scan",
    "while_loop",
]
