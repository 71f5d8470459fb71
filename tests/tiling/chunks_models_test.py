"""Keras models train the same in chunks, and their huge tensors are really gone."""

import math
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_memsave as ms
from tests import processes
from tests.replicas import two_replicas
from tests.steps import assert_close, normal
from tests.tiling.chunks_support import forced_chunks
from tf_memsave._compiler.goals import Goal
from tf_memsave._schedule import costs
from tf_memsave._tiling.sweeps import Keeping

L = keras.layers
STEPS, CLASSES = 23, 40
_rng = np.random.default_rng(0)
WORDS = _rng.integers(1, CLASSES, (10, STEPS))
PADDED = WORDS * (np.arange(STEPS) < _rng.integers(1, STEPS, (10, 1)))
WEIGHTS = _rng.random((10, STEPS), np.float32)


def on_words(*layers, mask_zero=False):
    embedding = L.Embedding(CLASSES, 6, mask_zero=mask_zero)
    return keras.Sequential([keras.Input((None,), dtype="int32"), embedding, *layers])


def stack():
    first, second = L.LSTM(24, return_sequences=True), L.GRU(24, return_sequences=True, dropout=0.2)
    return on_words(first, L.Dropout(0.2), second, L.LayerNormalization(), L.Dense(CLASSES))


def masked_stack_with_states():
    words = keras.Input((None,), dtype="int32")
    x = L.Embedding(CLASSES, 24, mask_zero=True)(words)
    h, *state = L.LSTM(24, return_sequences=True, return_state=True)(x)
    h = ms.layers.LSTM(24, return_sequences=True)(h + x, initial_state=state, mask=words > 0)
    return keras.Model(words, L.Dense(CLASSES)(h))


def bidirectional_between():
    forward = [L.GRU(24, return_sequences=True) for _ in range(3)]
    both = L.Bidirectional(forward[1])
    return on_words(forward[0], both, L.BatchNormalization(), forward[2], L.Dense(CLASSES))


def both_ways():
    stacked = [
        L.Bidirectional(L.LSTM(12, return_sequences=True, dropout=0.2)),
        L.GRU(24, return_sequences=True, go_backwards=True),
        L.Bidirectional(L.GRU(24, return_sequences=True), merge_mode="sum"),
    ]
    return on_words(*stacked, L.Dense(CLASSES), mask_zero=True)


def capped_softmax_head():
    frozen = L.Dense(CLASSES, trainable=False)
    return on_words(frozen, L.Lambda(lambda z: 3 * tf.tanh(z / 3)), L.Softmax(), mask_zero=True)


def time_distributed():
    return on_words(L.LSTM(24, return_sequences=True), L.TimeDistributed(L.Dense(CLASSES)))


def causal_convolutions():
    convolutions = [L.Conv1D(24, 3, padding="causal", dilation_rate=rate) for rate in (1, 4)]
    frozen = L.Conv1D(24, 2, padding="causal", trainable=False)
    return on_words(*convolutions, L.GRU(24, return_sequences=True), frozen, L.Dense(CLASSES))


def attending(attention):
    def model():
        words = keras.Input((None,), dtype="int32")
        h = L.Embedding(CLASSES, 4, mask_zero=True)(words)
        for _ in range(2):
            h += attention()(h, h, use_causal_mask=True)
        return keras.Model(words, L.Dense(CLASSES)(h))

    return model


def train(make_model, prepare, x=WORDS, batch_size=4, **options):
    """The last batch may be short, and then has a trace with an unknown size."""
    keras.utils.set_random_seed(0)
    model = prepare(make_model())
    from_logits = not isinstance(model.layers[-1], L.Softmax)
    model.compile(
        keras.optimizers.SGD(0.5),
        keras.losses.SparseCategoricalCrossentropy(from_logits),
        metrics=[keras.metrics.SparseTopKCategoricalAccuracy(5)],
        weighted_metrics=["accuracy"],
        **{"jit_compile": False} | options,
    )
    before = model.get_weights()
    fit = model.fit(x, WORDS, batch_size, sample_weight=WEIGHTS, shuffle=False, verbose=0)
    changes = [(new - old).ravel() for new, old in zip(model.get_weights(), before)]
    return fit.history, np.concatenate(changes)


class ModelsTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("stack", stack, {"batch_size": 5}),
        ("capped_softmax_head", capped_softmax_head, {"x": PADDED}),
    )
    def test_fit(self, make_model, options):
        self.assert_trains_alike(make_model, **options)

    @parameterized.named_parameters(
        ("time_distributed", time_distributed, {"batch_size": 10}),
        ("grouped", attending(lambda: L.GroupQueryAttention(2, 4, 2)), {"batch_size": 10}),
        ("masked_stack_with_states", masked_stack_with_states, {"x": PADDED}),
        ("bidirectional_between", bidirectional_between, {"batch_size": 10}),
        ("attention", attending(lambda: L.MultiHeadAttention(2, 2, dropout=0.2)), {"x": PADDED}),
    )
    @pytest.mark.slow
    def test_a_longer_fit(self, make_model, options):
        self.assert_trains_alike(make_model, **options)

    @parameterized.parameters(False, True)
    @pytest.mark.slow
    def test_a_stack_with_a_short_last_batch(self, jit_compile):
        self.assert_trains_alike(stack, jit_compile=jit_compile)

    def assert_trains_alike(self, make_model, **options):
        with forced_chunks(size=3) as chunks:
            ours = train(make_model, ms.convert, **options)
        self.assertNotEmpty(chunks)
        assert_close(ours, train(make_model, lambda model: model, **options), 1e-4)

    @pytest.mark.slow
    def test_causal_convolutions_run_in_the_region_of_a_recurrent_layer(self):
        with forced_chunks(size=3, large_share=0.5) as chunks:
            ours = train(causal_convolutions, ms.convert, batch_size=6)
        self.assertEqual({own.axis for own in chunks}, {1})
        self.assertLen({own.op.graph for own in chunks}, len(chunks))
        assert_close(ours, train(causal_convolutions, lambda model: model, batch_size=6), 1e-4)

    @parameterized.parameters(Keeping.REPEATED_PRODUCTS, Keeping.NOTHING)
    @pytest.mark.slow
    def test_layers_that_go_both_ways_run_in_one_region(self, keeping):
        def prefers(goal, found, best):
            return found.tiling.keeping is keeping

        with (
            forced_chunks(size=3, large_share=0.1) as chunks,
            mock.patch.object(Goal, "prefers", prefers),
            mock.patch.object(costs, "MOST_REPEATED_KEEPING_NOTHING", math.inf),
        ):
            ours = train(both_ways, ms.convert, x=PADDED)
        own, graph = chunks[0], chunks[0].tiling.graph
        ways = [
            own.region.direction(op, graph)
            for op in filter(graph.carries_forward, own.region.splits)
        ]
        self.assertIn(sorted(ways), ([-1, -1, -1, 1, 1], [-1, -1, 1, 1, 1]))
        assert_close(ours, train(both_ways, lambda model: model, x=PADDED), 1e-4)

    @pytest.mark.slow
    def test_each_replica_has_chunks_of_its_own(self):
        with two_replicas().scope():
            with forced_chunks(size=3) as chunks:
                ours = train(capped_softmax_head, ms.convert, batch_size=10)
            stock = train(capped_softmax_head, lambda model: model, batch_size=10)
        self.assertLen({own.op.device for own in chunks}, 2)
        assert_close(ours, stock, 1e-4)

    def test_a_dropout_mask_does_not_wait_for_the_whole_sequence(self):
        layers = [L.LSTM(8, return_sequences=True, dropout=0.2) for _ in range(2)]
        model = keras.Sequential([keras.Input((None, 8)), *layers])

        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(x, training=True) ** 2)
            return tape.gradient(loss, model.trainable_weights)

        ours = tf.function(ms.checkpoint_gradients(step), [tf.TensorSpec([None, STEPS, 8])])
        with forced_chunks(size=3):
            graph = ours.get_concrete_function().graph
        sweeps = [
            op
            for op in graph.get_operations()
            if op.type == "IdentityN" and op.name.startswith("memsave_chunks/stand_in")
        ]
        self.assertLen(sweeps, 2)  # One forward and one backward.

    def test_state_moves_once(self):
        def run(decorate):
            keras.utils.set_random_seed(0)
            layers = [L.LSTM(24, return_sequences=True, stateful=True) for _ in range(2)]
            model = keras.Sequential([keras.Input((STEPS, 3), batch_size=2), *layers])

            @tf.function
            @decorate
            def step(x):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_sum(model(x) ** 2)
                return tape.gradient(loss, model.trainable_weights)

            gradients = [step(normal(2, STEPS, 3, seed=seed)) for seed in range(2)]
            return gradients, [state.value for layer in layers for state in layer.states]

        with forced_chunks(size=4) as chunks:
            ours = run(ms.checkpoint_gradients)
        self.assertEqual([own.axis for own in chunks], [1])
        assert_close(ours, run(lambda step: step), 1e-4)


def attention_step(q):
    with tf.GradientTape() as tape:
        tape.watch(q)
        h = q
        for _ in range(2):
            h = keras.ops.dot_product_attention(h, h, h, is_causal=True)
        loss = tf.reduce_sum(h**2)
    return tape.gradient(loss, q)


def contrastive_step(z):
    with tf.GradientTape() as tape:
        tape.watch(z)
        distances = tf.reduce_sum((z[:, None] - z[None]) ** 2, -1)
        loss = tf.reduce_mean(tf.reduce_logsumexp(-distances, 1))
    return tape.gradient(loss, z)


def picking_step(h):
    with tf.GradientTape() as tape:
        tape.watch(h)
        log_probabilities = tf.nn.log_softmax(h @ normal(8, 2048))
        targets = tf.argmax(h, -1)[..., None] * 99
        loss = -tf.reduce_sum(keras.ops.take_along_axis(log_probabilities, targets, -1))
    return tape.gradient(loss, h)


def measured_peaks(step, shape, specs=None):
    """Ours and the plain one. Call it in a new process: a large heap makes `measure` coarse."""
    x = normal(*shape)
    ours, plain = (tf.function(f, specs) for f in (ms.checkpoint_gradients(step), step))
    assert_close(ours(x), plain(x), 1e-4)
    return [ms.measure(f, (x,)).peak_bytes for f in (ours, plain)]


def shifted_step(h, w, words, dropped=1, encode=tf.identity, skipped=0):
    with tf.GradientTape() as tape:
        tape.watch([h, w])
        whole = tf.tensordot(encode(h), w, 1)
        logits, labels = whole[:, skipped : -dropped or None], words[:, skipped + dropped :]
        logits *= tf.random.stateless_uniform(tf.shape(logits), (1, 2))
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        loss = (
            tf.reduce_mean(losses) + tf.reduce_mean(whole[:, :-1] ** 2) + tf.reduce_mean(whole**2)
        )
    return loss, tf.argmax(logits, -1), tape.gradient(loss, [h, w])


class ShiftedLogitsTest(parameterized.TestCase):
    def inputs(self, steps, batch=1):
        return normal(batch, steps, 3), normal(3, CLASSES), tf.constant(WORDS[:batch, :steps])

    @parameterized.parameters(
        *[(0, 1, None, False), (0, 2, None, False), (0, 1, 10, False), (0, 2, None, True)],
        *[(1, 0, None, False), (2, 1, None, False), (1, 0, 10, False), (2, 1, None, True)],
    )
    def test_they_are_chunked_along_positions(self, skipped, dropped, steps, jit_compile):
        def step(h, w, words):
            return shifted_step(h, w, words, dropped, skipped=skipped)

        specs = [
            tf.TensorSpec([1, steps, 3]),
            tf.TensorSpec([3, CLASSES]),
            tf.TensorSpec([1, steps], tf.int64),
        ]
        ours, plain = (
            tf.function(f, specs, jit_compile=jit_compile)
            for f in (ms.checkpoint_gradients(step), step)
        )
        with forced_chunks(size=3) as chunks:
            ours.get_concrete_function()
        self.assertEqual([own.axis for own in chunks], [1])
        shortest = max(skipped + dropped, 1) + 1
        lengths = [shortest, 10] if jit_compile else [shortest, shortest + 1, 9, 10, 11]
        for length in [steps] if steps else lengths:
            assert_close(ours(*self.inputs(length)), plain(*self.inputs(length)), 1e-4)

    @parameterized.parameters({"dropped": 1}, {"dropped": 0, "skipped": 1})
    def test_they_never_exist_whole(self, **ends):
        specs = (
            tf.TensorSpec([1, 4096, 8]),
            tf.TensorSpec([8, 8000]),
            tf.TensorSpec([1, 4096], tf.int32),
        )
        report = ms.inspect(lambda *inputs: shifted_step(*inputs, **ends), specs)
        self.assertLess(report.peak_bytes_after, 4096 * 8000 * 4 / 5)

    def test_after_a_recurrent_layer(self):
        layer, inputs = L.GRU(3, return_sequences=True), self.inputs(10, batch=2)
        expected = shifted_step(*inputs, encode=layer)
        with forced_chunks(size=3, large_share=0.01, seed=1) as chunks:
            ours = ms.checkpoint_gradients(lambda *x: shifted_step(*x, encode=layer))(*inputs)
        self.assertNotEmpty(chunks)
        assert_close(ours, expected, 1e-4)


class ChoiceTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("attention", attention_step, (1, 4096, 2, 8)), ("contrastive", contrastive_step, (2048, 8))
    )
    def test_the_report_says_what_is_chunked(self, step, shape):
        report = ms.inspect(step, (tf.TensorSpec(shape),))
        plain = ms.inspect(step, (tf.TensorSpec(shape),), chunking=False)
        self.assertEmpty(plain.chunks)
        self.assertLess(report.peak_bytes_after, plain.peak_bytes_after / 8)
        self.assertEqual(report.peak_bytes_before, plain.peak_bytes_before)
        for chunks in report.chunks:
            self.assertEqual(chunks.count, math.ceil(chunks.shape[chunks.axis] / chunks.size))
            self.assertIn(f"{chunks.count} of {chunks.size}", repr(report))

    @parameterized.named_parameters(
        ("contrastive", contrastive_step, (1024, 16), None, 6),
        ("picked_targets", picking_step, (3, 700, 8), [tf.TensorSpec([None, None, 8])], 4),
    )
    def test_measured_memory_falls(self, step, shape, specs, factor):
        ours, plain = processes.call(measured_peaks, step, shape, specs)
        self.assertLess(ours, plain / factor)

    def test_dropout_on_a_batch_of_no_rows(self):
        def step(h):
            with tf.GradientTape() as tape:
                tape.watch(h)
                scores = tf.einsum("bqd,bkd->bqk", h, h)
                noise = tf.random.stateless_uniform(tf.shape(scores), (1, 2))
                loss = tf.reduce_sum(tf.nn.softmax(scores) * noise)
            return tape.gradient(loss, h)

        ours = tf.function(ms.checkpoint_gradients(step), [tf.TensorSpec([None, 40, 2])])
        with forced_chunks(size=3, seed=0) as chunks:
            self.assertEqual(ours(normal(0, 40, 2)).shape, (0, 40, 2))
        self.assertTrue(any(own.axis for own in chunks))

    def test_an_unknown_length_is_followed_through_positions_counted_in_floats(self):
        def step(h):
            with tf.GradientTape() as tape:
                tape.watch(h)
                angles = tf.range(tf.cast(tf.shape(h)[1], tf.float32))[:, None]
                loss = tf.reduce_sum(tf.tanh((tf.sin(angles) * h) @ normal(8, 4096)))
            return tape.gradient(loss, h)

        ours = tf.function(ms.checkpoint_gradients(step), [tf.TensorSpec([2, None, 8])])
        with forced_chunks() as chunks:
            ours.get_concrete_function()
        self.assertEqual([own.shape for own in chunks], [(2, costs.LONG_LENGTH, 4096)])

    def test_a_budget_brings_in_smaller_chunks(self):
        args = (tf.TensorSpec((2048, 8)),)
        [default] = ms.inspect(contrastive_step, args).chunks
        tight = ms.inspect(contrastive_step, args, memory_budget="1MiB")
        self.assertLess(tight.chunks[0].size, default.size)
        self.assertEmpty(ms.inspect(contrastive_step, args, memory_budget="100%").chunks)

    def test_heads_are_chosen_over_queries_unless_chunks_may_have_to_shrink(self):
        def axes(**options):
            report = ms.inspect(attention_step, (tf.TensorSpec((2, 1024, 8, 32)),), **options)
            return {own.shape[own.axis] for own in report.chunks}

        self.assertEqual(axes(), {8})
        self.assertEqual(axes(memory_budget="40MiB"), {1024})

    def test_two_chunks_in_flight_are_counted_and_a_budget_gives_them_up(self):
        def in_flight(**options):
            step = tf.function(ms.checkpoint_gradients(**options)(contrastive_step))
            ops = step.get_concrete_function(z).graph.get_operations()
            return {op.get_attr("parallel_iterations") for op in ops if "While" in op.type}

        z = normal(2048, 8)
        self.assertEqual((in_flight(), in_flight(memory_budget="24MiB")), ({2}, {1}))
        predicted = ms.inspect(contrastive_step, (z,)).peak_bytes_after
        measured, _ = processes.call(measured_peaks, contrastive_step, tuple(z.shape))
        self.assertLess(measured, 1.15 * predicted + 2**22)

    @parameterized.product(adjoint_a=[False, True], adjoint_b=[False, True])
    def test_a_transposed_product_is_computed_the_other_way_round(self, **flags):
        def step(a, b):
            with tf.GradientTape() as tape:
                tape.watch([a, b])
                scores = tf.transpose(tf.matmul(a, b, **flags), [0, 2, 1])
                loss = tf.reduce_sum(tf.sin(scores) * tf.range(4.0))
            return tape.gradient(loss, [a, b])

        a, b = normal(9, 4, 4), normal(1, 4, 4, seed=1)
        with forced_chunks(size=2) as chunks:
            assert_close(ms.checkpoint_gradients(step)(a, b), step(a, b), 1e-4)
        self.assertNotEmpty(chunks)

    def test_speed_chunks_nothing(self):
        args = (tf.TensorSpec((2048, 8)),)
        self.assertEmpty(ms.inspect(contrastive_step, args, checkpoints="speed").chunks)

    def test_a_bad_flag_is_refused(self):
        with self.assertRaisesRegex(ValueError, "chunking='no' is not a Python bool"):
            ms.checkpoint_gradients(contrastive_step, chunking="no")


def test_a_long_sum_in_bfloat16_is_no_further_from_the_exact_one_than_stocks():
    x, bias = 1 + normal(4096, 8) / 8, normal(8, seed=1)

    def step(dtype):
        with tf.GradientTape() as tape:
            tape.watch(bias)
            h = tf.nn.bias_add(tf.cast(x, dtype), tf.cast(bias, dtype))
            loss = tf.reduce_sum(tf.cast(tf.square(h), tf.float32))
        return tape.gradient(loss, bias)

    with forced_chunks(size=32) as chunks:
        ours = ms.checkpoint_gradients(step)(tf.bfloat16)
    exact = step(tf.float32)
    assert [own.axis for own in chunks] == [0]
    assert tf.norm(ours - exact) <= tf.norm(step(tf.bfloat16) - exact)
    assert_close(ours, exact, 1e-2)
