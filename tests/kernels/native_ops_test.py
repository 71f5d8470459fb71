"""The native ops, on every instruction set of this processor, against stock Keras cells."""

import concurrent.futures
import dataclasses
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_memsave._kernels.cells import keras_cells
from tf_memsave._kernels.native import library, ops
from tf_memsave._loops.kernel import Span

LIBRARY = library.load()
pytestmark = pytest.mark.skipif(isinstance(LIBRARY, str), reason=str(LIBRARY))
INSTRUCTION_SETS = getattr(LIBRARY, "instruction_sets", [])

CELLS = {
    "simple": keras.layers.SimpleRNNCell,
    "lstm": keras.layers.LSTMCell,
    "gru": keras.layers.GRUCell,
    "reset before": lambda *args, **kwargs: keras.layers.GRUCell(
        *args, reset_after=False, **kwargs
    ),
}
every_cell = pytest.mark.parametrize("kind", CELLS)


class Case:
    """One cell on one span, with random weights, inputs and incoming gradients."""

    def __init__(self, kind, steps, batch, features, units, masked=False, spare=0, **options):
        rng = np.random.default_rng([steps, batch, features, units])
        draw = lambda *shape: rng.normal(size=shape).astype("float32")
        self.cell = CELLS[kind](units, seed=1, **options)
        self.cell.build((batch, features))
        for weight in self.cell.trainable_weights:
            weight.assign(draw(*weight.shape) / (features + units) ** 0.5)
        self.steps = steps
        self.x, self.d_hs = draw(steps + spare, batch, features), draw(steps + spare, batch, units)
        self.mask = rng.random((steps + spare, batch)) < 0.7 if masked else None
        self.state = [draw(batch, units) for _ in range(1 + (kind == "lstm"))]
        self.d_state = [draw(batch, units) for _ in self.state]
        # The cell keeps these for all later calls.
        self.cell.get_dropout_mask(tf.ones([batch, features]))
        self.cell.get_recurrent_dropout_mask(tf.ones([batch, units]))
        [self.config] = keras_cells.configs_of(self.cell, True)

    def stock(self):
        x, first = tf.constant(self.x), [*map(tf.constant, self.state)]
        with tf.GradientTape() as tape:
            tape.watch([x, first])
            state, hs = first, []
            for t in range(self.steps):
                new = tf.nest.flatten(self.cell.call(x[t], state, training=True)[1])
                if self.mask is not None:
                    new = [tf.where(self.mask[t][:, None], a, b) for a, b in zip(new, state)]
                state = new
                hs.append(state[0])
            hs = tf.stack(hs + [tf.zeros_like(first[0])] * (len(x) - self.steps))
            pairs = zip([*state, hs], [*self.d_state, self.d_hs])
            loss = sum(tf.reduce_sum(y * d) for y, d in pairs)
        return [*state, hs, *tape.gradient(loss, [*first, x, *self.cell.trainable_weights])]

    def arguments(self):
        xs = [tf.constant(x) for x in (self.x, self.mask) if x is not None]
        constants = keras_cells.constants_of(self.cell, True)
        return constants, [*map(tf.constant, self.state)], Span(xs, self.steps, None)

    def native(self, **how):
        (constants, first, span), config = self.arguments(), self.config
        last, hs, saved = ops.forward(config, constants, first, span, True, **how)
        assert_same_bits(ops.forward(config, constants, first, span, False, **how), [last, hs])
        given = [first[0], hs, *saved], [*map(tf.constant, self.d_state)], tf.constant(self.d_hs)
        gradients = ops.backward(config, constants, span, *given, True, True, **how)
        return tf.nest.flatten([last, hs, gradients])

    def check(self, tolerance=2e-5):
        expected = self.stock()
        for instructions in INSTRUCTION_SETS:
            actual = self.native(instructions=instructions, threads=3)
            for i, (a, e) in enumerate(zip(actual, expected, strict=True)):
                assert a.shape == e.shape
                scale = np.abs(e.numpy()[np.isfinite(e)]).max(initial=1e-30)
                np.testing.assert_allclose(
                    a, e, rtol=0, atol=tolerance * scale, err_msg=f"{instructions}, result {i}"
                )


def assert_same_bits(actual, expected):
    for a, e in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        assert a.numpy().tobytes() == e.numpy().tobytes()


@every_cell
def test_sizes_around_every_vector_panel_and_block(kind):
    sizes = [(1, 1, 1, 1), (3, 2, 5, 3), (2, 7, 16, 17), (4, 9, 33, 32), (3, 67, 7, 41)]
    sizes += [(2, 5, 300, 9), (3, 1, 65, 270), (2, 131, 3, 64)]
    for i, shape in enumerate(sizes):
        Case(kind, *shape, masked=i % 2, spare=i % 3, use_bias=i != 2).check()


@every_cell
@pytest.mark.parametrize("recurrent_rate", [0.0, 0.4])
def test_dropout(kind, recurrent_rate):
    # With a recurrent rate, Keras draws masks for each gate.
    rates = {"dropout": 0.3, "recurrent_dropout": recurrent_rate}
    for shape in [(3, 5, 6, 7), (3, 50, 260, 19), (2, 3, 4, 261)]:
        Case(kind, *shape, masked=True, **rates).check()


@every_cell
def test_bfloat16_at_odd_and_even_depths(kind):
    def rounded(x):
        return tf.cast(tf.cast(x, tf.bfloat16), tf.float32).numpy()

    for shape, rate in [((3, 5, 1, 7), 0.0), ((2, 9, 259, 34), 0.5), ((2, 3, 18, 261), 0.0)]:
        case = Case(kind, *shape, masked=True, dropout=rate, recurrent_dropout=rate)
        case.x, case.state = rounded(case.x), [*map(rounded, case.state)]
        case.config = dataclasses.replace(case.config, dtype=tf.bfloat16)
        case.check(tolerance=2e-2)
        hs = case.native(threads=1)[len(case.state)]
        np.testing.assert_array_equal(hs, rounded(hs))


@every_cell
def test_activations(kind):
    names = ["linear", "relu", "sigmoid", "tanh"]
    for activation, for_gates in zip(names, names[1:] + names[:1]):
        gates = {} if kind == "simple" else {"recurrent_activation": for_gates}
        Case(kind, 2, 3, 4, 5, activation=activation, **gates).check()


@pytest.mark.parametrize("instructions", INSTRUCTION_SETS)
@pytest.mark.parametrize("activation", ["tanh", "sigmoid"])
def test_an_activation_keeps_its_digits_from_tiny_to_saturated(activation, instructions):
    magnitudes = np.concatenate([np.geomspace(1e-30, 80, 3000), np.linspace(0, 20, 3000)])
    x = np.concatenate([magnitudes, -magnitudes, [np.inf, -np.inf, 1e38, -1e38, np.nan]])
    case = Case("simple", 1, len(x), 1, 1, activation=activation, use_bias=False)
    case.cell.kernel.assign([[1.0]])
    case.cell.recurrent_kernel.assign([[0.0]])
    case.x = x.astype("float32").reshape(1, -1, 1)
    x = case.x.ravel().astype("float64")
    expected = np.tanh(x) if activation == "tanh" else 1 / (1 + np.exp(np.minimum(-x, 700)))
    actual = case.native(instructions=instructions)[0].numpy().ravel()
    np.testing.assert_allclose(actual, expected, rtol=4e-7, atol=1e-300)
    np.testing.assert_array_equal(actual[-5:], expected[-5:].astype("float32"))


@every_cell
@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_nans_and_infinities_go_where_they_go_in_keras(kind, activation):
    for value in (np.nan, np.inf, -np.inf):
        for place in ("x", "d_hs"):
            case = Case(kind, 3, 3, 2, 5, activation=activation)
            getattr(case, place)[1, 1, 1] = value
            # Whether a sum of infinite gradients is a NaN depends on how it is bracketed.
            if place == "x" or np.isnan(value):
                case.check()


@every_cell
@pytest.mark.parametrize("padding", ["ragged", "one member", "all"])
def test_padding_is_skipped_without_a_trace(kind, padding):
    case = Case(kind, 9, 53, 5, 40, masked=True, dropout=0.2, recurrent_dropout=0.2)
    lengths = {"ragged": np.arange(53) % 10, "one member": 9 * (np.arange(53) == 52), "all": 0}
    case.mask = np.arange(9)[:, None] < np.broadcast_to(lengths[padding], 53)
    case.check()


@every_cell
def test_a_nan_in_the_padding_reaches_the_gradients_as_in_keras(kind):
    case = Case(kind, 3, 3, 20, 5, masked=True)
    case.mask[1:, 1], case.x[1, 1, 18] = False, np.nan
    assert np.isnan(case.stock()[-3]).any() and np.isnan(case.native()[-3]).any()
    # A SimpleRNN keeps nothing of a masked step, so there the NaN reaches fewer gradients.
    if kind != "simple":
        case.check()


@every_cell
def test_saturated_gates(kind):
    case = Case(kind, 3, 4, 3, 6, masked=True)
    case.x[:, :2] *= 1e6
    case.check()


@every_cell
@pytest.mark.parametrize("shape", [(2, 0, 3, 4), (0, 3, 2, 4), (2, 3, 0, 4)])
def test_no_rows_no_steps_and_no_features(kind, shape):
    case = Case(kind, *shape, masked=True, spare=1, kernel_initializer="zeros")
    if case.steps:
        return case.check()
    zeros = [np.zeros(value.shape) for value in (case.x, *case.cell.trainable_weights)]
    expected = [*case.state, 0 * case.d_hs, *case.d_state, *zeros]
    for a, e in zip(case.native(), expected, strict=True):
        np.testing.assert_array_equal(a, e, strict=False)


@every_cell
@pytest.mark.parametrize("shape", [(20, 37, 70, 50), (6, 1, 9, 530), (5, 3, 9, 300)])
def test_any_number_of_threads_gives_the_same_bits(kind, shape):
    case = Case(kind, *shape, masked=True, dropout=0.2, recurrent_dropout=0.2)
    for instructions in INSTRUCTION_SETS:
        alone = case.native(instructions=instructions, threads=1)
        for threads in (2, 5):
            assert_same_bits(case.native(instructions=instructions, threads=threads), alone)


def test_many_ops_at_once_share_the_threads_and_then_rest():
    cases = [Case("lstm", 8, 1, 4, 256), Case("gru", 10, 33, 40, 64)]
    expected = [case.native(threads=1) for case in cases]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        runs = [pool.submit(cases[i % 2].native, threads=8) for i in range(60)]
        for i, run in enumerate(runs):
            assert_same_bits(run.result(timeout=60), expected[i % 2])
    start = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - start < 0.1


@every_cell
def test_gradients_are_added_to_totals_that_stay_as_they_were_for_others(kind):
    case = Case(kind, 3, 50, 4, 5)
    constants, state, span = case.arguments()
    _, hs, saved = ops.forward(case.config, constants, state, span, True)
    given = case.config, constants, span, [state[0], hs, *saved], state, hs, False, True
    totals = [tf.ones_like(weight) for weight in constants]
    alone, summed = ops.backward(*given)[2], ops.backward(*given, totals=totals)[2]
    for gradient, result, total in zip(alone, summed, totals, strict=True):
        np.testing.assert_allclose(result, gradient + 1, atol=2e-5)
        np.testing.assert_array_equal(total, 1)


@pytest.mark.parametrize(
    ("backwards", "dtype"), [(False, "float32"), (True, "float32"), (True, "bfloat16")]
)
def test_a_span_is_written_and_the_sequence_stays_as_it_was_for_others(backwards, dtype):
    values = tf.random.stateless_normal([4, 2, 3], [0, 0], dtype=dtype)
    sequence = tf.ones([2, 7, 3], dtype)
    for start, count in [(0, 4), (4, 3), (7, 0)]:
        expected = np.ones([2, 7, 3], "float32")
        steps = values.numpy()[:count][:: -1 if backwards else 1]
        expected[:, start : start + count] = steps.swapaxes(0, 1)
        written = ops.write_span(values, start, count, backwards, sequence)
        np.testing.assert_array_equal(written, expected)
        np.testing.assert_array_equal(sequence, 1)


def test_a_span_that_does_not_fit_is_refused():
    values, sequence = tf.ones([4, 2, 3]), tf.ones([2, 7, 3])
    for start, count in [(-1, 2), (0, -1), (0, 5), (4, 4), (2**31 - 1, 2)]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=f"Cannot write {count} of 4"):
            ops.write_span(values, start, count, False, sequence)
    for wrong in (sequence[1:], sequence[..., 1:], sequence[0]):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"Axis \d of|axes, but"):
            ops.write_span(values, 0, 1, False, wrong)


def test_every_wrong_shape_is_refused():
    case = Case("lstm", 2, 3, 4, 5, masked=True, dropout=0.5, recurrent_dropout=0.5)
    constants, state, span = case.arguments()
    _, hs, saved = ops.forward(case.config, constants, state, span, True)
    tensors = [constants[:3], span.xs, [state[0], hs, *saved], state, hs, constants[:3]]

    def run(weights, xs, reserve, d_state, d_hs, totals):
        given = [*weights, *constants[3:]], span._replace(xs=xs), reserve, d_state, d_hs
        return ops.backward(case.config, *given, True, True, totals)

    run(*tensors)
    flat = tf.nest.flatten(tensors)
    for i, tensor in enumerate(flat):
        for wrong in (tensor[1:], tensor[..., 1:], tensor[..., tf.newaxis]):
            with pytest.raises(tf.errors.InvalidArgumentError, match=r"Axis \d of|axes, but"):
                run(*tf.nest.pack_sequence_as(tensors, [*flat[:i], wrong, *flat[i + 1 :]]))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"count": 3}, "count is 3, but x has 2 steps"),
        ({"count": -1}, "count is -1"),
        ({"x": np.zeros([2**40, 0, 4], "float32")}, "at most 2147483647"),
        ({"cell": "other"}, 'no cell "other"'),
        ({"cell": "gru"}, "state_count is 2"),
        ({"input_masks": 2}, "input_masks is 2"),
        ({"use_bias": False}, "constant_count is 3"),
        ({"instructions": "mmx"}, 'no instruction set "mmx"'),
    ],
)
def test_wrong_arguments_are_refused(wrong, message):
    case = Case("lstm", 2, 3, 4, 5)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        ops.forward(case.config, *case.arguments(), True, **wrong)
