"""One budget for recomputation, loops and chunks together."""

import re

import keras
import pytest
import tensorflow as tf

import tf_memsave as ms
from tests.steps import assert_close, gradient_step, normal
from tf_memsave._compiler import pipeline
from tf_memsave._schedule import costs

L = keras.layers


def planned(monkeypatch, step, x, budget):
    """The outcome of the step under `budget`, and the decorated step."""
    outcomes, finish = [], pipeline.finish

    def noting(*args):
        outcomes[:] = finish(*args)
        return outcomes

    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "finish", noting)
        decorated = tf.function(ms.checkpoint_gradients(step, memory_budget=budget))
        decorated.get_concrete_function(x)
    return outcomes[0], decorated


def smallest_budget(step, x):
    with pytest.raises(ValueError, match="smallest budget that works") as refusal:
        ms.checkpoint_gradients(step, memory_budget=1)(x)
    return re.search(r"works is ([\d.]+\w+)", str(refusal.value))[1]


def test_loops_take_what_a_budget_leaves_unless_they_have_their_own(monkeypatch):
    layers = ms.layers.LSTM(32, return_sequences=True), ms.layers.GRU(32, memory_budget="2MiB")
    step = gradient_step(keras.Sequential([keras.Input((1024, 2)), *layers]))
    outcome, _ = planned(monkeypatch, step, normal(32, 1024, 2), "1GiB")
    free, bound = outcome.dataflow.requests
    assert free.default.replays >= 1 and outcome.allowances[free].replays == 0
    assert bound not in outcome.allowances and bound.default.bytes <= 2 * 2**20


@pytest.mark.slow
def test_the_smallest_budget_of_a_stack_takes_more_levels_and_works(monkeypatch):
    monkeypatch.setattr(costs, "SMALLEST_TENSOR_TO_CHUNK", 2**12)
    layers = L.LSTM(32, return_sequences=True), L.Dense(32, "tanh"), L.GRU(32)
    step, x = gradient_step(keras.Sequential([keras.Input((211, 2)), *layers])), normal(16, 211, 2)
    outcome, decorated = planned(monkeypatch, step, x, smallest_budget(step, x))
    [chunks] = outcome.chunks
    assert outcome.allowances[chunks.request].levels > 2
    assert_close(decorated(x), step(x), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("is_tight", [False, True])
def test_a_gate_and_its_value_store_one_state_between_them(monkeypatch, is_tight):
    monkeypatch.setattr(costs, "SMALLEST_TENSOR_TO_CHUNK", 2**12)
    h = signal = keras.Input((1201, 8))
    for rate in 1, 9, 40:
        value, gate = (L.Conv1D(8, 2, 1, "causal", dilation_rate=rate)(h) for _ in range(2))
        h += L.Dense(8)(keras.ops.tanh(value) * keras.ops.sigmoid(gate))
    step, x = gradient_step(keras.Model(signal, L.Dense(1)(h))), normal(4, 1201, 8)
    outcome, decorated = planned(
        monkeypatch, step, x, smallest_budget(step, x) if is_tight else "700KiB"
    )
    [chunks] = outcome.chunks
    assert sum(len(sweep.first_runs) for sweep in chunks.tiling.sweeps) == 3
    assert (outcome.allowances[chunks.request].levels > 1) == is_tight
    assert_close(decorated(x), step(x), 1e-4)


def test_a_larger_budget_never_costs_more_time(monkeypatch):
    layers = [*(L.Dense(64, "tanh") for _ in range(6)), L.GRU(64)]
    step, x = gradient_step(keras.Sequential([keras.Input((256, 2)), *layers])), normal(16, 256, 2)
    outcomes = [planned(monkeypatch, step, x, f"{mib}MiB")[0] for mib in (4, 8, 32)]
    assert not any(outcome.is_over_budget for outcome in outcomes)
    assert outcomes[0].extra_cost > outcomes[1].extra_cost > outcomes[2].extra_cost


def test_the_batch_is_cut_before_a_budget_is_refused(monkeypatch):
    """Attention is first cut by its queries, which leaves the keys and values whole."""
    h = inputs = keras.Input((128, 16))
    for _ in range(2):
        h += L.MultiHeadAttention(2, 8)(h, h)
    step, x = gradient_step(keras.Model(inputs, h)), normal(64, 128, 16)
    outcome, decorated = planned(monkeypatch, step, x, "1536KiB")
    assert [chunks.axis for chunks in outcome.chunks] == [0]
    flat = [tf.concat([tf.reshape(g, [-1]) for g in run(x)], 0) for run in (decorated, step)]
    assert_close(*flat, 1e-4)
