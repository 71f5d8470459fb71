"""Peak memory of a real process. Every bound here fails if checkpointing is switched off."""

import sys

import keras
import pytest
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_memsave as ms
from benchmarks import peak
from benchmarks.workloads.recurrent import OneProductCell
from tests import memory_probe, processes
from tests import recurrent_support as support

BATCH, UNITS, STEPS = 256, 32, 256
# What autodiff needs of one LSTM layer, at the very least: four gates and two states a step.
LAYER_MIB = 6 * BATCH * UNITS * STEPS * 4 / 2**20


def layers_step(layers, mode="graph", training=False):
    x = tf.ones([BATCH, STEPS, 1])
    model = keras.Sequential(layers)
    model.build(x.shape)
    call = tf.function(model) if mode == "tape outside" else model

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(call(x, training=training))
        return tape.gradient(loss, model.trainable_weights)

    return step if mode == "tape outside" else support.in_mode(mode, step)


def two_lstms(mode="graph", **options):
    first = ms.layers.LSTM(UNITS, return_sequences=True, **options)
    return layers_step([first, ms.layers.LSTM(UNITS, **options)], mode)


def stack(mode="graph", cell=keras.layers.LSTMCell, **options):
    return layers_step([ms.layers.RNN([cell(UNITS), cell(UNITS)], **options)], mode)


def custom_cell(**options):
    layer = ms.layers.RNN(OneProductCell(4 * UNITS, dropout=0.1), **options)
    return layers_step([layer], training=True)


def pendulums(run):
    stiffness = tf.Variable(tf.ones([2**14]))

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            angle = run(lambda angle: angle - 0.01 * stiffness * tf.sin(angle), stiffness + 0)
        return tape.gradient(angle, stiffness)

    return step


def swing_while(**options):
    def run(move, angle):
        body = lambda i, angle: (i + 1, move(angle))
        return ms.while_loop(lambda i, _: i < 1000, body, (0, angle), **options)[1]

    return pendulums(run)


CASES = {
    "off": lambda: stack(memory_budget="100%"),
    "stack": stack,
    "eager": lambda: stack("eager"),
    "tape outside": lambda: stack("tape outside"),
    "xla": lambda: stack("xla"),
    "two layers": two_lstms,
    "static": lambda: two_lstms(unroll=True),
    "general": lambda: stack(cell=support.DoubledLSTMCell),
    "scan": lambda: pendulums(
        lambda move, a: ms.scan(lambda a, _: (move(a), None), a, length=1000)[0]
    ),
    "while": swing_while,
}


def measure_all():
    peaks = {}
    for name, make in CASES.items():
        step = make()
        step()
        peaks[name] = peak.resident_growth(step) / 2**20
    return peaks


@absltest.skipUnless(sys.platform == "linux", "Peak resident memory is read from /proc.")
@pytest.mark.slow
class MemoryTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.peaks = processes.call(measure_all, env=peak.EAGER_RELEASE_ENVIRONMENT)

    def test_the_probe_sees_a_run_with_no_checkpoints(self):
        self.assertGreater(self.peaks["off"], 2 * LAYER_MIB * 0.95)

    @parameterized.parameters("stack", "eager", "tape outside", "xla", "general")
    def test_a_stack_holds_no_whole_sequence(self, case):
        self.assertLess(self.peaks[case], 2 * LAYER_MIB / 4)

    @parameterized.parameters("two layers", "static")
    def test_two_layers_hold_little_but_the_sequence_between(self, case):
        self.assertLess(self.peaks[case], 2 * LAYER_MIB / 2.5)

    @parameterized.parameters("scan", "while")
    def test_loops(self, case):
        # The carry alone, at every step, would be 62 MiB.
        self.assertLess(self.peaks[case], 20)

    @parameterized.parameters((stack, 6), (swing_while, 4), (custom_cell, 8))
    def test_a_budget_is_held(self, make, mib):
        # A process of its own: the heap that other cases leave behind blurs a few MiB.
        self.assertLess(memory_probe.peak_mib(make, memory_budget=f"{mib}MiB"), 1.1 * mib)


if __name__ == "__main__":
    absltest.main()
