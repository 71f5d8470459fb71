"""Any of the numbers of a uniform draw, by arithmetic that XLA makes a single kernel of.

The generator is Philox-4x32-10 (Salmon et al. 2011, "Parallel Random Numbers: As Easy as 1, 2, 3").
TensorFlow's own op draws only consecutive numbers, so it would need a launch for each row.
"""

import functools

import numpy as np
import tensorflow as tf

from tf_memsave._tf import internals, placement
from tf_memsave._tf.aliases import Index, Tensors
from tf_memsave._tf.ordering import wait_for
from tf_memsave._tf.shapes import known

PER_COUNT = 4
MANTISSA_BITS = {tf.float32: 23, tf.float16: 10, tf.bfloat16: 7}

_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_OFFSETS = np.outer(range(_ROUNDS), [0x9E3779B9, 0xBB67AE85]).astype(np.uint32)
# An unknown count is rounded up to one of this many in each octave, since each is compiled.
_COUNTS_IN_AN_OCTAVE = 4


def uniform_runs(
    key: tf.Tensor,
    counter: tf.Tensor,
    dtype: tf.DType,
    layout: Tensors,
    count: Index,
    blocks: tf.Tensor | None = None,
) -> tf.Tensor:
    """`count` numbers in runs. `layout` is the first index, a run's length, and their distance.

    Under XLA, `blocks` may tell at which multiples of that distance the runs lie.
    """
    if internals.in_xla_context():
        return _as_xla_scales(_words(key, counter, layout, count, blocks), dtype)
    padded = count if known(count) is not None else _rounded_up(count)
    with placement.on(placement.host()):
        packed = tf.stack(layout)
    values = _kernel(dtype)(key, counter, packed, tf.convert_to_tensor(padded, tf.int32))
    return values if padded is count else values[:count]


@functools.cache
def _kernel(dtype: tf.DType) -> tf.types.experimental.PolymorphicFunction:
    def draw(key: tf.Tensor, counter: tf.Tensor, layout: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        return _from_low_bits(_words(key, counter, tf.unstack(layout), count), dtype)

    return tf.function(draw, autograph=False, jit_compile=True)


def _rounded_up(count: tf.Tensor) -> tf.Tensor:
    steps = 2 ** np.arange(28, dtype=np.int32)
    step = tf.reduce_max(tf.where(steps <= count // _COUNTS_IN_AN_OCTAVE, steps, 1))
    return -(-count // step) * step


def _words(
    key: tf.Tensor,
    counter: tf.Tensor,
    layout: Tensors,
    count: Index,
    blocks: tf.Tensor | None = None,
) -> tf.Tensor:
    """The counter's first 64 bits are zeros, so adding to them never carries."""
    first, run, distance = layout
    places = tf.range(tf.cast(count, tf.int64))
    runs = tf.truncatediv(places, run)
    runs = runs if blocks is None else tf.gather(blocks, runs)
    indices = first + runs * distance + tf.truncatemod(places, run)
    counts = counter[0] + tf.cast(tf.truncatediv(indices, PER_COUNT), tf.uint64)
    (a, b), (c, d) = _halves(counts), _halves(counter[1])
    # Without the barrier, XLA would start a kernel for each of these numbers.
    keys = wait_for([], tf.stack(_halves(key[0])) + _KEY_OFFSETS)
    for left, right in map(tf.unstack, tf.unstack(keys)):
        (a_low, a_high), (c_low, c_high) = (
            _halves(tf.cast(word, tf.uint64) * np.uint64(by))
            for word, by in zip((a, c), _MULTIPLIERS)
        )
        a, b, c, d = c_high ^ b ^ left, c_low, a_high ^ d ^ right, a_low
    lane = tf.truncatemod(indices, PER_COUNT)
    return tf.where(lane < 2, tf.where(lane < 1, a, b), tf.where(lane < 3, c, d))


def _halves(wide: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.cast(wide, tf.uint32), tf.cast(tf.bitwise.right_shift(wide, 32), tf.uint32)


def _from_low_bits(words: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    bits = MANTISSA_BITS[dtype]
    return tf.cast(tf.cast(words & np.uint32(2**bits - 1), tf.float32) * 2.0**-bits, dtype)


def _as_xla_scales(words: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """XLA makes a float32 of a word's high bits, and a bfloat16 by cutting that short."""
    if dtype == tf.float16:
        return _from_low_bits(words, dtype)
    values = _from_low_bits(tf.bitwise.right_shift(words, 9), tf.float32)
    if dtype == tf.bfloat16:
        values = tf.bitcast(tf.bitcast(values, tf.uint32) & np.uint32(0xFFFF0000), tf.float32)
    return tf.cast(values, dtype)
