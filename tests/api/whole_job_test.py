"""What a job takes beyond one warm step: its traces, its short last batch and its heaps."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_memsave as ms
from tests import processes
from tests.steps import assert_close, gradient_step, mlp, normal, recomputed_ops
from tf_memsave._compiler import pipeline
from tf_memsave._measuring import host

MiB = 2**20


@pytest.fixture
def plans(monkeypatch):
    """The notes of each graph that is planned."""
    planning = mock.Mock(wraps=pipeline.Analysis)
    monkeypatch.setattr(pipeline, "Analysis", planning)
    return lambda: [call.args[0] for call in planning.call_args_list]


@pytest.mark.parametrize("steps_per_execution", [1, 2, 8])
def test_a_step_is_planned_for_the_batches_that_come(plans, steps_per_execution):
    def trained(convert):
        model, x = convert(mlp(3)), normal(401, 8)
        model.compile("adam", "mse", steps_per_execution=steps_per_execution)
        logs = model.fit(x, x, 100, 2, 0, validation_data=(x, x), shuffle=False).history
        return logs, model.get_weights()

    assert_close(trained(ms.convert), trained(lambda model: model))
    assert {notes.batch for notes in plans()} - {None} == {100}


def test_a_trace_that_only_makes_variables_is_not_planned(plans):
    model = keras.Sequential([keras.layers.Dense(8, "tanh") for _ in range(12)])
    totals = []

    def step(x):
        totals[:] = totals or [tf.Variable(tf.zeros([]))]
        return totals[0].assign_add(1.0), gradient_step(model)(x)

    ours, x = tf.function(ms.checkpoint_gradients(step)), normal(256, 8)
    assert_close(ours(x), (1.0, gradient_step(model)(x)))
    assert len(plans()) == 1
    assert recomputed_ops(ours, x)


def test_a_first_trace_that_runs_is_planned(plans):
    model, means = mlp(), []

    def step(x):
        means[:] = means or [tf.Variable(tf.reduce_mean(x))]
        return gradient_step(model)(x - means[0])

    x = normal(256, 8)
    assert_close(ms.checkpoint_gradients(step)(x), gradient_step(model)(x - np.mean(x)))
    assert len(plans()) == 2


def kept_by_the_first_run(layer, shape):
    model = keras.Sequential([keras.Input(shape[1:]), *(layer() for _ in range(4))])
    function, x = tf.function(ms.checkpoint_gradients(gradient_step(model))), normal(*shape)
    step = function.get_concrete_function(x)
    host.release_freed_memory()
    before = host.allocated_bytes()
    step(x)
    return host.allocated_bytes() - before


def wide_block():
    hidden = keras.layers.Dense(256, "tanh")
    return keras.Sequential([hidden, keras.layers.Dense(32), keras.layers.BatchNormalization()])


def two_way_layer():
    return keras.layers.Bidirectional(keras.layers.GRU(16, return_sequences=True))


@pytest.mark.slow
@pytest.mark.parametrize("layer", [wide_block, two_way_layer])
def test_no_buffer_outlives_the_step(layer):
    env = {"TF_ONEDNN_USE_SYSTEM_ALLOCATOR": "1"}
    # As in stock, the gradient of the mean is a constant, of twice 8 MiB.
    assert processes.call(kept_by_the_first_run, layer, (64, 1024, 32), env=env) < 36 * MiB


def growth_in_some_steps(budget):
    step = tf.function(ms.checkpoint_gradients(gradient_step(mlp(16, 16)), memory_budget=budget))
    step, x = step.get_concrete_function(tf.TensorSpec([2**17, 16])), normal(2**17, 16)
    host.release_freed_memory()
    assert host.reset_peak_resident()
    resting = host.resident_bytes()
    for _ in range(4):
        step(x)
    return host.peak_resident_bytes() - resting


@pytest.mark.slow
@pytest.mark.parametrize("onednn", ["0", "1"])
def test_the_process_grows_by_the_budget_on_the_default_allocator(onednn):
    env = {"TF_ENABLE_ONEDNN_OPTS": onednn}
    assert processes.call(growth_in_some_steps, 96 * MiB, env=env) < (96 * 1.05 + 40) * MiB
