"""Train long sequences and deep models in a fraction of the memory."""

from tf_memsave import callbacks, layers, losses, probability
from tf_memsave._api.convert import convert
from tf_memsave._api.decorator import checkpoint_gradients
from tf_memsave._api.inspect import inspect
from tf_memsave._api.marks import mark
from tf_memsave._control_flow.scan import scan
from tf_memsave._control_flow.while_loop import while_loop
from tf_memsave._measuring.measure import measure
from tf_memsave._recompute.recompute import recompute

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
