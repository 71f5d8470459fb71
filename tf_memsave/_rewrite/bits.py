"""Packs bools eight to a byte, and back, with a few ops on words of eight bools."""

import numpy as np
import tensorflow as tf

# Times this, the lowest bit of each byte of a word lands in its highest byte.
_GATHERING = np.uint64(0x0102040810204080)
_LOWEST_BITS, _OWN_BITS = np.uint64(0x0101010101010101), np.uint64(0x8040201008040201)


def pack(mask: tf.Tensor) -> tf.Tensor:
    words = tf.bitcast(tf.reshape(tf.cast(mask, tf.uint8), [-1, 8]), tf.uint64)
    return tf.cast(tf.bitwise.right_shift(words * _GATHERING, 56), tf.uint8)


def unpack(bits: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    """`shape` has one unknown length at most."""
    words = (tf.cast(bits, tf.uint64) * _LOWEST_BITS) & _OWN_BITS
    return tf.reshape(tf.cast(tf.bitcast(words, tf.uint8), tf.bool), [n or -1 for n in shape])
