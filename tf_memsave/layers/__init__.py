"""Keras layers that recompute their activations in the backward pass."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name == "Recompute":
        return importlib.import_module(f"{__name__}._recompute").Recompute
    if name[0].isupper():
        return getattr(importlib.import_module(f"{__name__}._recurrent"), name)
    raise AttributeError(name)
