"""Importing the package leaves the process as it found it."""

import json

from absl.testing import absltest

from tests import memory_probe

_SCRIPT = """
import json, logging, os, random, sys, warnings
import keras, tensorflow as tf

def settings():
    return repr([
        dict(os.environ), warnings.filters, logging.root.level, random.getstate(),
        tf.get_logger().level, tf.executing_eagerly(), tf.config.functions_run_eagerly(),
        tf.config.optimizer.get_experimental_options(), tf.config.optimizer.get_jit(),
        tf.config.threading.get_inter_op_parallelism_threads(),
        tf.config.threading.get_intra_op_parallelism_threads(),
        tf.config.get_soft_device_placement(), tf.compat.v1.control_flow_v2_enabled(),
        tf.config.experimental.tensor_float_32_execution_enabled(),
        tf.debugging.is_traceback_filtering_enabled(), tf.compat.v1.get_seed(None),
        keras.config.floatx(), keras.config.dtype_policy().name,
        vars(tf.GradientTape), vars(keras.layers.RNN), vars(keras.Model), tf.while_loop,
    ])

# Keras imports a plotting library itself when it finds one; forget that, to see our own imports.
optional = ("tensorflow_probability", "tf_keras", "matplotlib", "pandas")
for name in [name for name in sys.modules if name.partition(".")[0] in optional]:
    del sys.modules[name]

before = settings()
import tf_memsave as ms
ms.layers.LSTM, ms.layers.Recompute, ms.losses, ms.probability.log_prob, ms.callbacks
ms.scan, ms.while_loop, ms.recompute, ms.checkpoint_gradients, ms.convert, ms.inspect, ms.measure
imported = [name for name in optional if name in sys.modules]

try:
    tf.config.threading.set_inter_op_parallelism_threads(3)
    tf.config.threading.set_inter_op_parallelism_threads(0)
    runtime_started = False
except RuntimeError:
    runtime_started = True
print(json.dumps([before, settings(), imported, runtime_started]))
"""


class ImportTest(absltest.TestCase):
    def test_changes_no_setting_starts_no_runtime_and_imports_no_optional_package(self):
        output = memory_probe.run_python("-c", _SCRIPT).splitlines()[-1]
        before, after, imported, runtime_started = json.loads(output)
        self.assertEqual(before.split(", "), after.split(", "))
        self.assertEmpty(imported)
        self.assertFalse(runtime_started)


if __name__ == "__main__":
    absltest.main()
