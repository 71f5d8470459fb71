"""Checks on the user's values and set-up that several entry points share."""

import numbers
from typing import Any

import keras


def is_int(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def require_tensorflow_backend() -> None:
    if (backend := keras.config.backend()) != "tensorflow":
        raise RuntimeError(
            f'tf_memsave needs the Keras backend "tensorflow", but it is "{backend}". '
            "Set KERAS_BACKEND=tensorflow before you import keras."
        )
