"""Runs every case and prints its row at once, so that a crash shows which case caused it."""

import importlib.metadata
import logging
import platform
import sys
import traceback
import warnings
from collections.abc import Sequence

import keras
import tensorflow as tf

from tf_memsave._cli.check.cases import CASES, Case
from tf_memsave._cli.check.comparison import compare
from tf_memsave._kernels.native import library
from tf_memsave._schedule.budget import format_size
from tf_memsave._tf import placement

_HEADINGS = ("case", "result", "difference", "Keras peak", "our peak", "Keras time", "our time")
_WIDTHS = (28, 8, 10, 10, 10, 10, 10)


def run_checks(steps: int) -> bool:
    """Prints a report in Markdown. Returns whether every case that ran agreed with Keras."""
    for name, value in _setting(steps).items():
        print(f"- {name}: {value}")
    print()
    _print_row(_HEADINGS)
    _print_row(["-" * width for width in _WIDTHS])
    tf.get_logger().addFilter(_is_not_about_retracing)
    try:
        failed = [case.name for case in CASES if not _check(case, steps)]
    finally:
        tf.get_logger().removeFilter(_is_not_about_retracing)
    print()
    if failed:
        print(f"Failed: {'; '.join(failed)}. Please put all of this output in a bug report.")
    else:
        print("Every case that ran agrees with Keras.")
    return not failed


def _is_not_about_retracing(record: logging.LogRecord) -> bool:
    """TensorFlow takes many models in a row for one that is traced again and again."""
    return "retracing" not in record.getMessage()


def _check(case: Case, steps: int) -> bool:
    if (case.needs_gpu and not placement.has_gpu()) or (case.uses_xla and not placement.has_xla()):
        _print_row([case.name, "no XLA" if case.uses_xla else "no GPU"])
        return True
    try:
        with warnings.catch_warnings():
            # Keras says so of its own recurrent layers, which do use the mask.
            warnings.filterwarnings("ignore", ".*does not support masking")
            found = compare(case, steps)
    except Exception:  # Whatever went wrong on this device, the other cases are still of use.
        print(f'The case "{case.name}" raised:\n{traceback.format_exc()}', file=sys.stderr)
        _print_row([case.name, "ERROR"])
        return False
    both = found.stock, found.ours
    _print_row(
        [
            case.name,
            "agrees" if found.agrees else "DIFFERS",
            f"{found.difference:.1e}",
            *(format_size(measured.peak_bytes) for measured in both),
            *(f"{measured.seconds:.3g} s" for measured in both),
        ]
    )
    return found.agrees


def _print_row(cells: Sequence[str]) -> None:
    padded = [cell.ljust(width) for cell, width in zip([*cells, *[""] * len(_WIDTHS)], _WIDTHS)]
    print(f"| {' | '.join(padded)} |", flush=True)


def _setting(steps: int) -> dict[str, str]:
    try:
        version = importlib.metadata.version("tf-memsave")
    except importlib.metadata.PackageNotFoundError:
        version = "(not installed)"
    setting = {
        "Versions": f"tf-memsave {version}, TensorFlow {tf.__version__}, Keras {keras.__version__}",
        "System": f"Python {platform.python_version()}, {platform.platform()}",
        "Device": _gpu() if placement.has_gpu() else "CPU, since TensorFlow sees no GPU",
        "Cells on a CPU": library.describe(),
    }
    return setting | {"Sequences": f"{steps:,} steps"}


def _gpu() -> str:
    gpu, build = tf.config.get_visible_devices("GPU")[0], tf.sysconfig.get_build_info()
    facts = [tf.config.experimental.get_device_details(gpu).get("device_name", "a GPU")]
    libraries = {"CUDA": "cuda_version", "cuDNN": "cudnn_version"}
    facts += [f"built for {name} {build[key]}" for name, key in libraries.items() if key in build]
    return ", ".join([*facts, "with XLA" if placement.has_xla() else "without XLA"])
