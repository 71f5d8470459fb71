"""Noise, such as dropout's: a chunk gets the very numbers of the whole draw.

Philox makes four numbers from each value of a counter, so any of them can be drawn by themselves.
A chunk's numbers lie in runs: one for each position of the axes before the one that is cut.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from tf_memsave import _target
from tf_memsave._ops import philox
from tf_memsave._ops.axes import Axes, Chunk, Known, NoRule
from tf_memsave._ops.philox import PER_COUNT
from tf_memsave._ops.record import Record, as_spelled, copies_of_all, like_input
from tf_memsave._tf import internals, placement
from tf_memsave._tf.aliases import Index, Tensors
from tf_memsave._tf.shapes import known as static
from tf_memsave._tf.shapes import maximum

_UNIFORM = "StatelessRandomUniformV2"
_MOST_RUNS_UNROLLED = 16


class _Generator(NamedTuple):
    op_type: str
    algorithm: int
    dtype: tf.DType


class _Runs(NamedTuple):
    """The rows `start` to `start + size` of each of `count` matrices of `length` by `width`.

    In a tile they are not the first so many matrices, and `blocks` tells which.
    """

    count: Index
    length: Index
    width: Index
    start: Index
    size: Index
    blocks: tf.Tensor | None = None


_Method: TypeAlias = Callable[[_Generator, tf.Tensor, tf.Tensor, _Runs], tf.Tensor]


def _noise(op: tf.Operation, known: Known) -> Axes:
    dims, [algorithm] = known.value(op.inputs[0]), known.ints(op.inputs[3])
    generator = _Generator(op.type, algorithm, op.outputs[0].dtype)
    # Such a counter starts with a word of zeros, so adding to that word never carries.
    if op.inputs[2].op.type != "StatelessRandomGetKeyCounter":
        raise NoRule
    setting = generator, op.device, internals.is_compiled_by_xla(op.graph)
    has_formula = op.type == _UNIFORM and generator.dtype in philox.MANTISSA_BITS

    def emit(op: tf.Operation, inputs: Tensors, chunk: Chunk) -> Tensors:
        runs = _runs_of(chunk)
        if internals.in_xla_context():
            saves_launches = True
        else:  # A kernel would be compiled for each number of blocks.
            saves_launches = static(runs.count) != 1 and runs.blocks is None
        saves_launches &= _target.device().is_gpu and has_formula
        by_formula = saves_launches and placement.has_xla() and _is_exact(_at_once, *setting)
        method = _at_once if by_formula else _run_by_run
        return [tf.reshape(method(generator, inputs[1], inputs[2], runs), chunk.dims)]

    is_possible = functools.partial(_is_exact, _run_by_run, *setting)
    return Axes({}, {0: range(len(dims))}, dims=dims, emit=emit, is_possible=is_possible)


def _runs_of(chunk: Chunk) -> _Runs:
    sides = {side.split.outputs[0].axis: side for side in chunk.sides}
    last = sides[axis := max(sides)]
    count = math.prod(chunk.dims[:axis]) * chunk.evaluate(last.split.outputs[0].outer)
    runs = _Runs(count, last.length, math.prod(chunk.dims[axis + 1 :]), last.start, last.size)
    if not chunk.across:
        return runs
    blocks = tf.zeros([1], tf.int64)
    for at, size in enumerate(chunk.dims[:axis]):
        start, length = (sides[at].start, sides[at].length) if at in sides else (0, size)
        rows = _long(start) + tf.range(_long(size))
        blocks = tf.reshape(blocks[:, tf.newaxis] * _long(length) + rows, [-1])
    return runs._replace(blocks=blocks)


def _long(value: Index) -> tf.Tensor:
    return tf.cast(value, tf.int64) if tf.is_tensor(value) else tf.constant(value, tf.int64)


def _at_once(generator: _Generator, key: tf.Tensor, counter: tf.Tensor, runs: _Runs) -> tf.Tensor:
    with placement.on(placement.host()):
        layout = [_long(rows) * _long(runs.width) for rows in (runs.start, runs.size, runs.length)]
    count = runs.count * runs.size * runs.width
    return philox.uniform_runs(key, counter, generator.dtype, layout, count, runs.blocks)


def _run_by_run(
    generator: _Generator, key: tf.Tensor, counter: tf.Tensor, runs: _Runs
) -> tf.Tensor:
    count, is_aligned = runs.size * runs.width, (static(runs.width) or 1) % PER_COUNT == 0
    # A GPU has no kernel to pad uint64, so the host would wait for it at each run.
    with placement.on(placement.host()):
        # Of no runs, as on a replica with no rows, `map_fn` could not tell the shape.
        indices = tf.range(_long(maximum(runs.count, 1))) if runs.blocks is None else runs.blocks
        indices.set_shape([static(maximum(runs.count, 1))])
        first_rows = indices * _long(runs.length) + _long(runs.start)
        firsts = first_rows[:, tf.newaxis] * _long(runs.width)
        skips = tf.cast(firsts // PER_COUNT, tf.uint64)
        starts = [tf.pad(skips, [[0, 0], [0, tf.size(counter) - 1]])]
        starts += [] if is_aligned else [tf.cast(firsts % PER_COUNT, tf.int32)]
    shape = tf.convert_to_tensor([count if is_aligned else count + PER_COUNT])
    generate, dtype = getattr(tf.raw_ops, generator.op_type), generator.dtype
    alg = tf.constant(generator.algorithm)

    def run(start: Tensors) -> tf.Tensor:
        # The counter is on the device, so the host would have to wait for it to add to it.
        values = generate(shape=shape, key=key, counter=counter + start[0], alg=alg, dtype=dtype)
        return values if is_aligned else tf.slice(values, start[1], [count])

    if (first_rows.shape[0] or math.inf) > _MOST_RUNS_UNROLLED:
        values = tf.map_fn(run, starts, fn_output_signature=dtype)
    else:
        values = tf.stack([run(list(start)) for start in zip(*map(tf.unstack, starts))])
    return values if static(runs.count) else values[: runs.count]


@functools.cache
def _is_exact(method: _Method, generator: _Generator, device: str, is_compiled: bool) -> bool:
    """Tries it, since each device and compiler has its own generator."""

    def whole_and_part(seed: tf.Tensor, start: tf.Tensor) -> Tensors:
        key, counter = tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed)
        whole = getattr(tf.raw_ops, generator.op_type)(
            shape=[2, 150, 7],
            key=key,
            counter=counter,
            alg=generator.algorithm,
            dtype=generator.dtype,
        )
        return [whole, method(generator, key, counter, _Runs(2, 150, 7, start, 9))]

    with tf.init_scope(), tf.device(device or None):
        function = tf.function(whole_and_part, autograph=False, jit_compile=is_compiled)
        whole, part = function(tf.constant([1, 2]), tf.constant(133))
        return np.array_equal(whole.numpy()[:, 133:142].ravel(), part.numpy().ravel())


RECORDS = {
    "Multinomial StatelessMultinomial": Record(shape=like_input(1), scratch=copies_of_all),
    "RandomShuffle": Record(shape=like_input(), scratch=copies_of_all),
    """RandomGamma RandomPoissonV2 StatelessRandomGammaV2 StatelessRandomGammaV3
    StatelessRandomPoisson""": Record(shape=as_spelled, scratch=copies_of_all),
    f"StatelessRandomNormalV2 {_UNIFORM}": Record(axes=_noise, shape=as_spelled),
    """RandomStandardNormal RandomUniform RandomUniformInt StatelessRandomNormal
    StatelessRandomUniform StatelessRandomUniformInt StatelessRandomUniformIntV2
    StatelessTruncatedNormal StatelessTruncatedNormalV2 TruncatedNormal""": Record(
        shape=as_spelled
    ),
}
