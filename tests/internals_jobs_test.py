"""Names the private symbol that has moved, when one does."""

import keras
import tensorflow as tf
from absl.testing import absltest

from tf_memsave import _internals_jobs as _internals


class InternalsTest(absltest.TestCase):
    def test_could_possibly_record(self):
        self.assertFalse(_internals.could_possibly_record())
        with tf.GradientTape():
            self.assertTrue(_internals.could_possibly_record())

    def test_seconds_spent_tracing(self):
        function = tf.function(tf.square)
        at_start = _internals.seconds_spent_tracing()
        function(tf.ones([]))
        after_trace = _internals.seconds_spent_tracing()
        function(tf.zeros([]))
        self.assertGreater(after_trace, at_start)
        self.assertEqual(_internals.seconds_spent_tracing(), after_trace)

    def test_get_keras_mask(self):
        embedded = keras.layers.Embedding(3, 2, mask_zero=True)(tf.constant([[1, 0]]))
        self.assertEqual(_internals.get_keras_mask(embedded).numpy().tolist(), [[True, False]])
        self.assertIsNone(_internals.get_keras_mask(tf.zeros([1])))


if __name__ == "__main__":
    absltest.main()
