"""A step that would run without this package must run with it, whatever its graph holds."""

import contextlib
import warnings
from collections.abc import Iterator

import tensorflow as tf


@contextlib.contextmanager
def leaving_alone(part: tf.Operation | str) -> Iterator[None]:
    """Turns a failure to analyse `part` into a warning. The code after the block carries on."""
    try:
        yield
    except Warning:  # The user's filters have made an error of it.
        raise
    except Exception as error:
        name = part if isinstance(part, str) else f'the op "{part.name}" ({part.type})'
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        warnings.warn(
            f"tf_memsave cannot analyse {name} and leaves it alone, so the step may take more "
            f"memory than planned. Its results are not affected. The cause was {reason}",
            stacklevel=3,
        )
