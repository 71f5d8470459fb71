"""Compiles a step for an A100. Nothing runs, and no kernel is tuned."""

import ctypes
import functools
import importlib.metadata
import importlib.util
import pathlib
import tempfile
from typing import NamedTuple

import keras
import tensorflow as tf

from benchmarks import extensions
from benchmarks.xla_gpu.launches import Launches, launches_of
from tf_memsave import _target
from tf_memsave._budget.xla import buffers
from tf_memsave._schedule import devices
from tf_memsave._tf import internals

_REPLY = ctypes.CFUNCTYPE(None, ctypes.c_bool, ctypes.c_void_p, ctypes.c_size_t)
_ASSEMBLER = "nvidia-cuda-nvcc-cu12"
# Tuning needs a device. The buffers are assigned before any machine code is optimised.
_FLAGS = """
    xla_gpu_target_config_filename: "{description}"
    xla_gpu_cuda_data_dir: "{cuda}"
    xla_gpu_autotune_level: 0
    xla_gpu_enable_triton_gemm: false
    xla_backend_optimization_level: 0
    xla_gpu_disable_gpuasm_optimizations: true
    xla_gpu_force_compilation_parallelism: 1
"""


def obstacle():
    if internals.RELEASE < (2, 22):
        return "It needs the descriptions of GPUs that TensorFlow has from 2.22 on."
    if not any(importlib.metadata.distributions(name=_ASSEMBLER)):
        return f"It needs CUDA's assembler: pip install {_ASSEMBLER}"
    return extensions.obstacle()


def compiled(step, *specs):
    """The `HloProto` of `step`, as it is planned and compiled for an A100."""
    with _target.planning_for(devices.GPU, _compile):
        function = tf.function(step, jit_compile=True).get_concrete_function(*specs)
    inputs, cpu = tf.nest.flatten(specs), tf.config.list_logical_devices("CPU")[0].name
    device = f"/job:localhost/replica:0/task:0{cpu}"
    return internals.xla_program(function, inputs, function.captured_inputs, device, _compile)


def compiled_training(job, convert=None):
    """The same for the step that `fit` would run with Adam, after `convert(model)` if given."""
    model = convert(job.model) if convert else job.model
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.optimizer.build(model.trainable_weights)
    [x] = model.inputs
    specs = (
        tf.TensorSpec([job.labels[0], *x.shape[1:]], x.dtype),
        tf.TensorSpec(job.labels, tf.int32),
    )
    return compiled(lambda *batch: model.train_step(batch), *specs)


class Figures(NamedTuple):
    peak_bytes: int
    total_bytes: int  # With the weights, the optimizer's state and the batch.
    launches: Launches


def figures_of(program):
    total = sum(each.size for each in program.buffer_assignment.buffer_allocations)
    return Figures(buffers.peak_bytes(program), total, launches_of(program))


def _compile(program):
    [cuda] = importlib.util.find_spec("nvidia.cuda_nvcc").submodule_search_locations
    with tempfile.NamedTemporaryFile(suffix=".txtpb") as description:
        pathlib.Path(description.name).write_bytes(_ask(_library().describe_a100))
        flags = _FLAGS.format(description=description.name, cuda=cuda).encode()
        return _ask(_library().compile, program, ctypes.c_size_t(len(program)), flags)


def _ask(function, *arguments):
    replies = []
    note = _REPLY(lambda failed, *bytes_at: replies.extend([failed, ctypes.string_at(*bytes_at)]))
    function(note, *arguments)
    failed, answer = replies
    if failed:
        raise RuntimeError(answer.decode())
    return answer


@functools.cache
def _library():
    external = pathlib.Path(tf.sysconfig.get_include(), "external")
    folders = [f"-I{external / name}" for name in ("farmhash_archive/src", "highwayhash")]
    return ctypes.CDLL(str(extensions.build(pathlib.Path(__file__).with_suffix(".cc"), *folders)))
