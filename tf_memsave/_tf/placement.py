"""Where a loop computes, and where it keeps its checkpoints."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tf_memsave._tf import internals


class Swap(NamedTuple):
    device: str
    host: str


def current_device() -> str:
    if tf.executing_eagerly():
        return internals.eager_device()
    return tf.no_op().device or internals.eager_device()


def has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def accelerator() -> str | None:
    """The accelerator on which an op made now would run."""
    if not has_gpu():
        return None
    spec = tf.DeviceSpec.from_string(current_device())
    if spec.device_type is None:
        spec = spec.replace(device_type="GPU", device_index=0)
    return None if spec.device_type == "CPU" else spec.to_string()


def has_xla() -> bool:
    """Whether XLA compiles for the GPU, if there is one. With tensorflow-metal it does not."""
    return not has_gpu() or _gpu_has_xla()


@functools.cache
def _gpu_has_xla() -> bool:
    # An exponential needs CUDA's libdevice, which an installation may lack.
    probe = tf.function(lambda x: tf.exp(x), autograph=False, jit_compile=True)
    with tf.init_scope(), internals.stop_recording():
        if not tf.executing_eagerly():  # Nothing can be tried in a TensorFlow 1 graph.
            return True
        try:
            with tf.device("/GPU:0"):
                probe.get_concrete_function(tf.TensorSpec([2]))(tf.ones([2])).numpy()
        except tf.errors.OpError:
            return False
    return True


def host() -> str | None:
    """The CPU beside the accelerator. Under XLA there is no going there."""
    device = None if internals.in_xla_context() else accelerator()
    if device is None:
        return None
    spec = tf.DeviceSpec.from_string(device)
    return spec.replace(device_type="CPU", device_index=0).to_string()


def scatters_on_host() -> bool:
    """Under op determinism a GPU hands each `ScatterNd` to the CPU, with its whole operand."""
    return internals.is_deterministic() and host() is not None


def on(device: str | None) -> contextlib.AbstractContextManager[Any]:
    """`tf.device`, but None changes nothing."""
    return tf.device(device) if device else contextlib.nullcontext()


@contextlib.contextmanager
def beside(op: tf.Operation, scope: str | None = None) -> Iterator[None]:
    """New ops go on the device of `op`, wait for nothing else, and are seen by no tape."""
    graph = op.graph
    with (
        graph.as_default(),
        graph.device(None),
        graph.device(op.device),
        internals.without_control_dependencies(graph),
        graph.name_scope(scope),
        internals.stop_recording(),
    ):
        yield


def copied_here(tensor: tf.Tensor) -> tf.Tensor:
    """`tensor` on the current device. Grappler would drop an `Identity`, to save the copy."""
    return tf.ensure_shape(tensor, tensor.shape)


def leave_returned_lists_in_place() -> None:
    """Call it last in a function or a loop body that is being traced.

    TensorFlow adds an `Identity` to each result. On a GPU, that would fetch a whole list from the
    host.
    """
    if has_gpu() and not tf.executing_eagerly():
        internals.place_further_ops(tf.compat.v1.get_default_graph(), _device_beside_list)


def detached_in_place(tensor: tf.Tensor) -> tf.Tensor:
    """`tf.stop_gradient`, on the device of `tensor`, even if a function returns the result."""
    if not has_gpu():
        return tf.stop_gradient(tensor)
    with on(tensor.device), tf.compat.v1.get_default_graph().device(_device_beside_list):
        return tf.stop_gradient(tensor)


def _device_beside_list(op: tf.Operation) -> str:
    source = op.inputs[0] if op.type in ("Identity", "StopGradient") else None
    if source is None or source.dtype != tf.variant or source.op.type != "Identity":
        return op.device
    # A function returns a list on its own device, unless the list's op has a colocation.
    if source.device:
        internals.colocate(op, source.op)
    return source.device or op.device


def swap_for(swap_memory: bool) -> Swap | None:
    device = accelerator() if swap_memory else None
    if device is None:
        return None
    if (home := host()) is None:
        warn_once(
            "swap_memory=True has no effect under XLA, which keeps every tensor on one device. "
            "Pass jit_compile=False to swap."
        )
        return None
    return Swap(device, home)


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
