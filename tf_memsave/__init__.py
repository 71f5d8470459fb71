"""Train long sequences and deep models in a fraction of the memory."""

import importlib
from typing import Any

_HOMES = {
    "scan": "_loops.scan",
    "while_loop": "_loops.while_loop",
    "recompute": "_replay.recompute",
    "checkpoint_gradients": "_decorator",
    "mark": "_graph.marks",
    "convert": "_convert",
    "inspect": "_inspect",
    "measure": "_measuring.measure",
}


def __getattr__(name: str) -> Any:
    if name in ("callbacks", "layers", "losses", "probability"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(name)
