"""What a report says of the checkpointed peak. Where advice can be followed, the tests do so."""

import functools
import pickle
import re

import keras
import pytest
import tensorflow as tf

import tf_memsave as ms
from tests.steps import gradient_step, mlp

ROWS = tf.TensorSpec([1024, 8])


def refusal_of(step, *specs, **options):
    with pytest.raises(ValueError, match="too small") as refusal:
        ms.inspect(step, specs, **options)
    return refusal.value


def step_of(forward, weight_shape=(8, 8)):
    weight = tf.Variable(tf.ones(weight_shape))

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(forward(x, weight))
        return tape.gradient(loss, weight)

    return step


def test_the_peak_is_listed_by_layer_under_the_users_names():
    # The second call of "a" has the name scope "a_1".
    shared, other = (keras.layers.Dense(8, "tanh", name=name) for name in ("a", "a_1"))
    blocks = [keras.layers.Dense(8, "tanh", name=f"block{i}_dense") for i in range(11)]
    x = inputs = keras.Input((8,))
    for layer in (shared, shared, shared, other, *blocks):
        x = layer(x)
    report = ms.inspect(gradient_step(keras.Model(inputs, x)), (ROWS,))
    counts = {g.layer: g.count for g in report.largest if g.op == "Tanh"}
    assert (counts["a"], counts["a_1"], counts["block7_dense"]) == (3, 1, 1)
    assert re.search(r"block0_dense \.\.\. block10_dense \(11 layers\)", str(report))
    assert "Alive at the checkpointed peak" in str(report)
    for groups, peak in (
        (report.largest, report.peak_bytes_before),
        (report.largest_after, report.peak_bytes_after),
    ):
        assert 0.99 * peak <= sum(group.bytes for group in groups) <= peak


def test_a_metric_is_named_and_leaving_it_out_helps():
    def report_with(metrics):
        model = mlp(1)
        model.compile("sgd", "mse", metrics=metrics)
        return ms.inspect(model.train_step, ((ROWS, ROWS),))

    report = report_with([keras.metrics.Precision([0.1 * i for i in range(1, 9)], name="picky")])
    assert report.largest_after[0].layer == "metric picky"
    assert 'leave the metric "picky" out' in report.advice
    without = report_with(None)
    assert without.peak_bytes_after < report.peak_bytes_after / 2
    assert "metric" not in str(without)


def test_a_refusal_has_the_advice_and_the_report_of_the_smallest_plan():
    step = gradient_step(mlp(4))
    error = refusal_of(step, ROWS, memory_budget="50KiB")
    [smallest] = re.findall(r"works is ([\d.]+\w+)", str(error))
    accepted = ms.inspect(step, (ROWS,), memory_budget=smallest)
    assert error.report.peak_bytes_after == pytest.approx(accepted.peak_bytes_after, rel=0.01)
    assert error.report.budget_bytes == 50 * 1024
    assert "use a smaller batch" in error.report.advice
    assert error.report.advice in str(error)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
    with pytest.raises(ValueError, match=re.escape(error.report.advice)):
        ms.checkpoint_gradients(step, memory_budget="50KiB")(tf.ones(ROWS.shape))
    # A share shrinks with the batch.
    large = tf.TensorSpec([2**20, 8])
    assert "smaller batch" not in str(refusal_of(step, large, memory_budget="1%", chunking=False))


def test_the_lower_budget_that_it_names_works():
    step = functools.partial(gradient_step(mlp(6)), tf.ones(ROWS.shape))  # No batch to search for.
    roomy = ms.inspect(step, memory_budget="100%")
    [lower] = re.findall(r'budget as low as "(.+?)"', roomy.advice)
    tight = ms.checkpoint_gradients(step, memory_budget=lower)
    report = ms.inspect(tight)
    assert report.peak_bytes_after < 0.8 * roomy.peak_bytes_after
    assert "as low as" not in report.advice


def test_no_smaller_batch_is_advised_at_batch_1():
    step, x = step_of(lambda x, w: tf.tanh(tf.tanh(x @ w) @ w)), tf.ones([1, 1024, 8])
    layer = ms.layers.GRU(8, memory_budget=100)
    for attempt in (
        lambda: ms.inspect(step, (x,), memory_budget=100),
        lambda: ms.checkpoint_gradients(step, memory_budget=100)(x),
        lambda: layer(x),
        lambda: tf.function(layer, input_signature=[tf.TensorSpec([None, 1024, 8])])(x),
        lambda: ms.scan(lambda h, x: (h * x, h), x[0, 0], x[0], memory_budget=1),
    ):
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError)) as refusal:
            attempt()
        assert re.search("shorter or smaller inputs|make the state smaller", str(refusal.value))
        assert not re.search("smaller batch|lower the batch|largest batch", str(refusal.value))
    with pytest.raises(ValueError, match="lower the batch size"):
        layer(tf.ones([2, 1024, 8]))


def test_gradients_of_weights_do_not_call_for_a_smaller_batch():
    advice = ms.inspect(gradient_step(mlp(2, 256)), (tf.TensorSpec([2, 256]),)).advice
    assert re.search(r"gradients and updates of weights.*256x256.*train fewer weights", advice)
    assert "smaller batch" not in advice


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: keras.optimizers.SGD(global_clipnorm=1.0), "global clipping"),
        (lambda: keras.optimizers.SGD(gradient_accumulation_steps=2), "gradient accumulation"),
        (lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()), "loss scaling"),
        (lambda: keras.optimizers.SGD(clipnorm=1.0), None),
    ],
)
def test_it_says_why_all_gradients_are_alive_at_once(make, cause):
    model, rows = mlp(3, 256), tf.TensorSpec([2, 256])
    model.compile(make(), "mse", jit_compile=False)
    advice = ms.inspect(model.train_step, ((rows, rows),)).advice
    assert cause in advice if cause else "at once" not in advice
    assert not re.search("recompute|smaller batch", advice)


def test_what_a_branch_takes_is_not_called_weights():
    def branching(x, w):
        return tf.cond(x[0, 0] > 0, lambda: tf.tanh(tf.tanh(tf.tanh(x @ w) @ w) @ w), lambda: x @ w)

    step = functools.partial(step_of(branching), tf.ones([4096, 8]))  # No batch to search for.
    assert "weights" not in str(refusal_of(step, memory_budget=1))


def test_a_budget_is_advised_where_only_chunks_would_help():
    step = step_of(lambda x, w: tf.tanh(x @ w))
    step = functools.partial(step, tf.ones([2**17, 8]))
    free = ms.inspect(step)
    [lower] = re.findall(r'budget as low as "(.+?)"', free.advice)
    tight = ms.inspect(step, memory_budget=lower)
    assert tight.chunks and tight.peak_bytes_after < free.peak_bytes_after / 2
    assert "as low as" not in tight.advice


def test_no_budget_is_advised_where_none_would_work():
    def mixing(x, weight):
        y = tf.tanh(x * weight)
        return tf.cumsum(tf.cumsum(y, 0), 1) * y

    step = functools.partial(step_of(mixing, [1]), tf.ones([2**9, 2**9]))
    free = ms.inspect(step)
    assert "budget" not in free.advice
    refusal_of(step, memory_budget=int(0.8 * free.peak_bytes_after))


def test_it_says_why_a_tensor_stays_whole():
    normalised = mlp(1, between=lambda: [keras.layers.BatchNormalization(name="norm")])
    assert '"norm" averages over it' in ms.inspect(gradient_step(normalised), (ROWS,)).advice
    normalised = mlp(1, between=lambda: [keras.layers.LayerNormalization()])
    assert "cannot" not in ms.inspect(gradient_step(normalised), (ROWS,)).advice
    inverse = step_of(lambda x, w: tf.linalg.inv(x + w))
    advice = ms.inspect(inverse, (tf.TensorSpec([512, 8, 8]),)).advice
    assert "cannot be split because MatrixInverse" in advice


@pytest.mark.parametrize(
    ("options", "remedy"),
    [({"checkpoints": "speed"}, 'checkpoints="memory"'), ({"chunking": False}, "chunking=False")],
)
def test_it_names_an_option_that_stands_in_the_way(options, remedy):
    step = step_of(lambda x, w: tf.tanh(x @ w) ** 2, (8, 16384))
    limited, free = ms.inspect(step, (ROWS,), **options), ms.inspect(step, (ROWS,))
    assert remedy in limited.advice
    assert remedy not in free.advice
    assert free.peak_bytes_after < limited.peak_bytes_after / 2


def test_it_names_a_loop_with_a_plan_of_its_own():
    layer = ms.layers.GRU(32, segment_length=512, name="encoder")
    model = keras.Sequential([keras.Input((512, 4)), layer])
    report = ms.inspect(gradient_step(model), (tf.TensorSpec([16, 512, 4]),))
    assert 'take the segment_length off GRU "encoder"' in report.advice
    assert (report.largest_after[0].layer, report.largest_after[0].op) == (
        "encoder",
        "working memory",
    )


def noisy(x, w):
    for _ in range(12):
        x = tf.tanh(x @ w) * tf.random.normal(x.shape)
    return x


def looping(x, w):
    def body(i, h):  # Python cannot be run again, so the loop stays as it is.
        return i + 1, tf.tanh(h @ w) + tf.reshape(tf.py_function(lambda: 0.0, [], tf.float32), [])

    return tf.while_loop(lambda i, _: i < 30, body, (0, x), maximum_iterations=30)[1]


def compiled(x, w):
    def chain(x):
        for _ in range(12):
            x = tf.tanh(x @ w)
        return x

    return tf.function(chain, jit_compile=True)(x)


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (noisy, r"stateful random draws.*advice_test\.py:\d+.*tf\.random\.stateless"),
        (looping, r'loop "while", which is not checkpointed'),
        (compiled, r"tf_memsave\.recompute"),
    ],
)
def test_it_names_what_no_plan_can_drop(forward, expected, source_lines):
    assert re.search(expected, ms.inspect(step_of(forward), (ROWS,)).advice)
