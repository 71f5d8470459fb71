"""A budget holds for each batch of a step whose shapes are unknown, or a warning says otherwise."""

import contextlib
import re
import warnings

import keras
import pytest
import tensorflow as tf
from keras import layers

import tf_memsave as ms
from tests import memory_probe
from tests.replicas import two_replicas
from tests.steps import assert_close, gradient_step, mlp, normal, recomputed_ops
from tf_memsave._schedule.budget import parse_budget

SEQUENCES = [tf.TensorSpec([None, None, 8])]


def sequential(*stack):
    return keras.Sequential([keras.Input((None, 8)), *stack])


def causal_convolutions(width=16, depth=3):
    return sequential(
        *(layers.Conv1D(width, 3, padding="causal", activation="tanh") for _ in range(depth))
    )


def recurrent_stack(width=16):
    return sequential(*(layers.LSTM(width, return_sequences=True) for _ in range(2)))


def bidirectional(width=16):
    return sequential(layers.Bidirectional(layers.GRU(width)))


def custom_cell(width=16):
    return sequential(layers.RNN(layers.GRUCell(width, "elu"), go_backwards=True))


def attention(width=16):
    # The gradient of the keys' bias would be nothing but rounding noise.
    x, attend = keras.Input((None, 8)), layers.MultiHeadAttention(2, width, use_bias=False)
    return keras.Model(x, attend(x, x, use_causal_mask=True))


def budgeted(step, budget, signature=SEQUENCES, **options):
    decorated = ms.checkpoint_gradients(step, memory_budget=budget)
    return tf.function(decorated, input_signature=signature, **options)


@contextlib.contextmanager
def budget_warnings():
    said = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", message=".*budget")
        yield said
    said += [str(warning.message) for warning in caught if "budget" in str(warning.message)]


@pytest.mark.filterwarnings("error:.*budget")
def test_one_trace_of_convolutions_fits_any_batch_in_tiles():
    plain = gradient_step(causal_convolutions())
    ours, stock = budgeted(plain, "200KiB"), tf.function(plain, input_signature=SEQUENCES)
    for shape in [(2, 5), (1, 1), (3, 37), (256, 21), (256, 30)]:
        assert_close(ours(normal(*shape, 8)), stock(normal(*shape, 8)), 1e-4)
    assert ours.experimental_get_tracing_count() == 1


@pytest.mark.parametrize("make", [recurrent_stack, bidirectional, custom_cell, attention])
def test_one_trace_gives_stock_gradients_and_one_warning_for_what_cannot_fit(make):
    plain = gradient_step(make())
    ours, stock = budgeted(plain, "200KiB"), tf.function(plain, input_signature=SEQUENCES)
    with budget_warnings() as said:
        for shape in [(2, 5), (1, 1), (3, 37)]:
            assert_close(ours(normal(*shape, 8)), stock(normal(*shape, 8)), 1e-4)
    assert not said
    with budget_warnings() as said:
        for shape in [(256, 21), (256, 30)]:
            assert_close(ours(normal(*shape, 8)), stock(normal(*shape, 8)), 1e-4)
    [message] = said
    assert "inputs of (256, 21, 8)" in message
    assert ours.experimental_get_tracing_count() == 1


@pytest.mark.slow
def test_the_budget_that_a_warning_names_works_and_is_near_that_of_definite_shapes():
    step, x = (
        gradient_step(sequential(*mlp(8).layers, layers.BatchNormalization())),
        normal(9, 700, 8),
    )
    with budget_warnings() as said:
        budgeted(step, "10KiB")(x)
    named = re.search(r"smallest budget for it is (\S+)\. ", said[0])[1]
    with budget_warnings() as said:
        budgeted(step, named)(x)
    assert not said
    with pytest.raises(ValueError, match="too small") as refusal:
        budgeted(step, "10KiB", None)(x)
    smallest = re.search(r"that works is (\S+)\. ", str(refusal.value))[1]
    assert 1 <= parse_budget(named).size / parse_budget(smallest).size < 1.3


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.slow
def test_the_rows_that_a_plain_loop_stacks_grow_with_the_batch(is_trained):
    decay = tf.Variable(0.5, trainable=is_trained)

    def scanned(x):
        return tf.scan(lambda h, row: tf.tanh(decay * h + row), tf.transpose(x, [1, 0, 2]))

    step, x = selecting_step(scanned), normal(16, 200, 8)
    with budget_warnings() as said:
        ours = budgeted(step, "200KiB")
        ours(x[:2, :10])
    assert not said
    with pytest.warns(UserWarning, match=r"too small for a batch with inputs of \(16, 200, 8\)"):
        assert_close(ours(x), tf.function(step)(x), 1e-4)


@pytest.mark.parametrize(
    "resize",
    [lambda x: x[:, -256:], lambda x: tf.pad(x, [[0, 0], [0, -tf.shape(x)[1] % 128], [0, 0]])],
    ids=["capped", "padded"],
)
def test_a_length_that_the_step_changes_is_not_underestimated(resize):
    weight = tf.Variable(tf.eye(8))

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.tanh(tf.tanh(resize(x) @ weight) @ weight))
        return tape.gradient(loss, weight)

    x, options = normal(4, 257, 8), {"memory_budget": "10KiB", "chunking": False}
    with pytest.raises(ValueError, match="too small") as refusal:
        ms.checkpoint_gradients(step, **options)(x)
    signature = [tf.TensorSpec([4, None, 8])]
    with budget_warnings() as said:
        tf.function(ms.checkpoint_gradients(step, **options), input_signature=signature)(x)
    named = re.search(r"smallest budget for it is (\S+)\. ", said[0])[1]
    smallest = re.search(r"that works is (\S+)\. ", str(refusal.value))[1]
    assert 0.95 <= parse_budget(named).size / parse_budget(smallest).size < 1.4


@pytest.mark.parametrize("is_joined", [False, True])
def test_two_lengths_grow_each_by_itself_unless_they_add_up(is_joined):
    weight = tf.Variable(tf.eye(8))

    @tf.function(reduce_retracing=True)
    @ms.checkpoint_gradients(memory_budget="1MiB", chunking=False)
    def step(source, target):
        with tf.GradientTape() as tape:
            if is_joined:
                source = target = tf.concat([source, target], 1)
            loss = tf.reduce_sum(tf.tanh(tf.matmul(target @ weight, source, transpose_b=True)))
        return tape.gradient(loss, weight)

    with budget_warnings() as said:
        for lengths in [(12, 5), (5, 12), (4, 1000)]:
            step(*(normal(2, length, 8) for length in lengths))
    assert bool(said) == is_joined


def test_a_mask_of_length_by_length_grows_with_the_sequence():
    weight = tf.Variable(tf.eye(8))

    def step(x, mask):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(
                tf.tanh(tf.tanh(mask @ x) @ weight @ tf.transpose(x, [0, 2, 1]) * mask)
            )
        return tape.gradient(loss, weight)

    ours = budgeted(step, "64MiB", [*SEQUENCES, tf.TensorSpec([None, None, None])])
    batch = normal(2, 9, 8), normal(2, 9, 9)
    with budget_warnings() as said:
        assert_close(ours(*batch), step(*batch), 1e-4)
    assert not said


def test_lengths_that_depend_on_each_other_are_followed():
    weight = tf.Variable(tf.eye(8))

    @tf.function(reduce_retracing=True)
    @ms.checkpoint_gradients(memory_budget="64MiB")
    def step(x, longer):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.tanh(x @ weight) * longer[:, 1:])
        return tape.gradient(loss, weight)

    step(normal(2, 5, 8), normal(2, 6, 8))
    with budget_warnings() as said:
        for length in 7, 3000:
            batch = normal(2, length, 8), normal(2, length + 1, 8)
            assert_close(step(*batch), step.python_function.__wrapped__(*batch), 1e-4)
    assert not said


@pytest.mark.slow
def test_a_step_that_reads_a_second_batch_after_its_first_update_runs():
    model = bidirectional()
    optimizer = keras.optimizers.SGD(0.1)
    optimizer.build(model.trainable_weights)

    def step(batches):
        for _ in range(2):
            optimizer.apply(gradient_step(model)(next(batches)), model.trainable_weights)

    data = tf.data.Dataset.range(20, 22).map(lambda n: tf.ones([2, n, 8]))
    before = model.get_weights()
    step(iter(data))
    expected = model.get_weights()
    model.set_weights(before)
    with budget_warnings():
        budgeted(step, "1MiB", None)(iter(data))
    assert_close(model.get_weights(), expected, 1e-4)


@pytest.mark.parametrize("shape", [(3, 8), (4, 6)], ids=["short last batch", "padded batch"])
def test_shapes_that_vary_keep_a_budget_that_is_smaller_than_a_weight(shape):
    model = keras.Sequential([keras.Input((None, 128)), layers.Dense(32000, lora_rank=2)])
    stock = gradient_step(model)
    ours = budgeted(stock, "12MiB", None, reduce_retracing=True)
    with budget_warnings() as said:
        for x in normal(4, 8, 128), normal(*shape, 128):
            assert_close(ours(x), stock(x), 1e-4)
    assert not said


def fit_on_lengths(model, lengths, **settings):
    model.compile("sgd", "mse", **settings)
    x = normal(4, max(lengths), 8)
    batches = tf.data.Dataset.from_tensor_slices(lengths).map(lambda n: (x[:, :n], x[:, :n]))
    model.fit(batches, shuffle=False, verbose=0)
    return model.get_weights()


def normalised():
    keras.utils.set_random_seed(0)
    return sequential(*mlp(3).layers, layers.BatchNormalization())


@pytest.mark.parametrize("settings", [{"jit_compile": True}, {"steps_per_execution": 2}], ids=str)
@pytest.mark.slow
def test_fit_warns_once_of_a_batch_that_is_too_large(settings):
    lengths = [8, 12, 4000, 4000]
    with budget_warnings() as said:
        ours = fit_on_lengths(ms.convert(normalised(), memory_budget="256KiB"), lengths, **settings)
    assert_close(ours, fit_on_lengths(normalised(), lengths, **settings), 1e-3)
    assert sum("inputs of (4, 4000, 8)" in message for message in said) == 1


@pytest.mark.slow
def test_each_replica_holds_the_budget():
    def weights(convert):
        with two_replicas().scope():
            keras.utils.set_random_seed(0)
            model = convert(sequential(layers.GRU(8, return_sequences=True)))
            return fit_on_lengths(model, [20, 30, 70])

    with budget_warnings() as said:
        ours = weights(lambda model: ms.convert(model, memory_budget="1MiB"))
    assert not said
    assert_close(ours, weights(lambda model: model), 1e-4)


def test_a_compiled_step_says_up_to_which_inputs_its_budget_holds():
    step = budgeted(gradient_step(mlp()), "1MiB", [tf.TensorSpec([None, 8])], jit_compile=True)
    with pytest.warns(UserWarning, match=r"holds for inputs up to about \(\d+, 8\)"):
        assert recomputed_ops(step)


def test_an_exported_step_calls_no_python(tmp_path):
    module = tf.Module()
    module.weight = tf.Variable(tf.eye(8))

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.tanh(x @ module.weight))
        return tape.gradient(loss, module.weight)

    module.step = budgeted(step, "1MiB")
    with budget_warnings():
        tf.saved_model.save(module, tmp_path)
    assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(tmp_path)
    assert_close(loaded.step(normal(2, 3, 8)), step(normal(2, 3, 8)))


SELECTIONS = {
    "trimmed": lambda x: x[:, : tf.reduce_max(tf.math.count_nonzero(x[..., 0], 1, dtype="int32"))],
    "masked": lambda x: tf.boolean_mask(x, x[..., 0] > -10),
    "gathered": lambda x: tf.gather_nd(x, tf.where(x[..., 0] > -10)),
    "partitioned": lambda x: tf.dynamic_partition(x, tf.cast(x[..., 0] > 10, tf.int32), 2)[0],
}


def selecting_step(select, width=8):
    weights = [tf.Variable(tf.eye(width)) for _ in range(16)]

    def step(x):
        with tf.GradientTape() as tape:
            h = select(x)
            for weight in weights:
                h = tf.tanh(h @ weight)
            loss = tf.reduce_sum(h)
        return tape.gradient(loss, weights)

    return step


@pytest.mark.parametrize("name", SELECTIONS)
def test_what_the_data_selects_is_planned_for_at_its_largest(name):
    x = normal(4, 64, 8)
    report = ms.inspect(selecting_step(SELECTIONS[name]), (x,), memory_budget="100KiB")
    whole = ms.inspect(selecting_step(tf.identity), (x,))
    assert 1 <= report.peak_bytes_before / whole.peak_bytes_before < 1.2
    assert report.peak_bytes_after <= 100 * 1024 < report.peak_bytes_before


def test_a_selection_that_may_be_too_large_is_reported_and_not_refused():
    step, x = selecting_step(SELECTIONS["masked"]), normal(4, 64, 8)
    with pytest.warns(UserWarning, match="may be exceeded.*at its largest"):
        assert_close(budgeted(step, "10KiB", None)(x), step(x))


def test_a_size_with_no_bound_gets_the_lowest_peak_and_a_warning():
    step = selecting_step(lambda x: tf.tile(x, [tf.cast(x[0, 0], tf.int32), 1]))
    with pytest.warns(UserWarning, match='cannot be checked.*"Tile" depends on the data'):
        assert recomputed_ops(budgeted(step, "1GiB", None), tf.ones([64, 8]))


def long_batch(make, width, budget, shape):
    step, x = budgeted(gradient_step(globals()[make](width)), budget), normal(*shape, 8)
    step(x[:2, :20])
    return lambda: step(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "shape", "mib"),
    [
        ("causal_convolutions", (8, 6000), 12),
        ("recurrent_stack", (8, 3000), 10),
        ("bidirectional", (32, 3000), 20),
        ("attention", (2, 1000), 20),
    ],
)
def test_a_batch_larger_than_any_before_is_within_the_budget(make, shape, mib):
    if make == "attention" and keras.__version__.startswith("3.9."):
        pytest.skip("Its causal mask is built whole, and a warning says that the batch cannot fit.")
    peak = memory_probe.peak_mib(long_batch, make=make, width=96, budget=f"{mib}MiB", shape=shape)
    assert peak <= 1.1 * mib


def selected_batch(name):
    step = budgeted(selecting_step(SELECTIONS[name], 64), "20MiB", None)
    x = normal(8, 1024, 64)
    return lambda: step(x)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["trimmed", "masked"])
def test_the_budget_holds_behind_a_selection(name):
    assert memory_probe.peak_mib(selected_batch, name=name) <= 20
