"""Loads the native library, and says whether and how it runs here."""

import ctypes
import functools
import os
import pathlib
from typing import Any, NamedTuple

import tensorflow as tf

from tf_memsave._tf import internals, placement

_WIDEST_FIRST = ("avx512", "avx2", "baseline")
_SWITCH = "TF_MEMSAVE_NATIVE"


class Library(NamedTuple):
    ops: Any
    instruction_sets: list[str]  # Those that this processor has, the widest first.


def load() -> Library | str:
    """The library, or the reason why it does not run."""
    setting = os.environ.get(_SWITCH, "")
    if setting not in ("", "0", "1", *_WIDEST_FIRST):
        raise ValueError(
            f"{_SWITCH}={setting!r} is not a setting. Set it to 0 to turn the native kernel off, "
            f"to one of {', '.join(_WIDEST_FIRST)} for no wider instructions, or leave it unset."
        )
    return f"{_SWITCH}=0 turns the native kernel off" if setting == "0" else _open()


def runs_here() -> bool:
    """Whether what is being traced may hold native ops."""
    if internals.in_xla_context() or placement.accelerator():
        return False
    # Its workers are other processes, which need not have this package.
    if isinstance(tf.distribute.get_strategy(), tf.distribute.ParameterServerStrategy):
        return False
    return isinstance(load(), Library)


def settings() -> dict[str, Any]:
    """The attributes that say how an op is to run."""
    return {"instructions": _instructions(), "threads": threads()}


def require() -> Library:
    library = _open()
    if isinstance(library, str):
        raise RuntimeError(f"A native op was asked for, but {library}.")
    return library


def describe() -> str:
    """Which kernel runs the built-in cells in float32 on a CPU, outside `jit_compile=True`."""
    library = load()
    if isinstance(library, str):
        return f"XLA, since {library}"
    count = threads()
    return f"native ({_instructions()}, {count} thread{'s' * (count > 1)})"


def threads() -> int:
    """The size of TensorFlow's intra-op pool, found as TensorFlow finds it."""
    variable = os.environ.get("TF_NUM_INTRAOP_THREADS", "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    asked = tf.config.threading.get_intra_op_parallelism_threads()
    return max(asked or (variable.isdecimal() and int(variable)) or cores or 1, 1)


def _instructions() -> str:
    setting = os.environ.get(_SWITCH)
    allowed = _WIDEST_FIRST[_WIDEST_FIRST.index(setting) if setting in _WIDEST_FIRST else 0 :]
    return next(name for name in require().instruction_sets if name in allowed)


@functools.cache
def _open() -> Library | str:
    path = pathlib.Path(__file__).with_name("libmemsave.abi3.so")
    if not path.exists():
        return "the native kernel was not built: install tf_memsave again, with a C compiler"
    try:
        # TensorFlow must be the first to open it, or it would not see the ops being registered.
        ops = tf.load_op_library(str(path))
    except (tf.errors.OpError, RuntimeError) as error:
        return f"the native kernel does not load: {error}"
    if not hasattr(ops, "MemsaveCellForward"):
        return "the native kernel does not find the C API of this TensorFlow"
    if not hasattr(ops, "MemsaveScript"):
        return "the native kernel is older than its source: install tf_memsave again"
    can_run = ctypes.CDLL(str(path)).memsave_can_run
    return Library(ops, [name for name in _WIDEST_FIRST if can_run(name.encode())])
