"""Keeps the start-up notices of TensorFlow's C++ code out of an example's output."""

import contextlib
import os
import sys
from collections.abc import Iterator

_STDERR = 2


@contextlib.contextmanager
def tensorflow_import() -> Iterator[None]:
    """TensorFlow logs while it loads, before it reads its log level. A level of 0 shows all."""
    if "tensorflow" in sys.modules or os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "3":
        yield
        return
    with open(os.dup(_STDERR), "w") as original, open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(original.fileno(), _STDERR)
