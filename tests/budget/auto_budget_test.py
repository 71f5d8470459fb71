"""`memory_budget="auto"` on a CPU. tests/stand_in_gpu has it on a GPU."""

import dataclasses
import re
import sys
from unittest import mock

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf

import tf_memsave as ms
from tests import processes
from tests.replicas import two_replicas
from tests.steps import assert_same_when_rewritten, gradient_step, mlp, normal, recomputed_ops
from tf_memsave._budget import auto_budget
from tf_memsave._measuring import headroom, host
from tf_memsave._schedule import costs, devices
from tf_memsave._schedule.budget import parse_budget
from tf_memsave._tf import internals

MIB = 2**20


@pytest.fixture
def free(monkeypatch):
    """The host's free bytes, as a mock. Test steps are tiny, so the fixed margins are off."""
    reading = mock.Mock(return_value=1024 * MIB)
    monkeypatch.setattr(headroom, "physical_bytes", reading)
    monkeypatch.setattr(headroom, "address_bytes", lambda: None)
    monkeypatch.setattr(host, "release_freed_memory", lambda: None)
    monkeypatch.setattr(host, "unmap_freed_blocks", mock.Mock())
    monkeypatch.setattr(devices, "CPU", dataclasses.replace(devices.CPU, auto_runtime_bytes=0))
    monkeypatch.setattr(costs, "AUTO_BYTES_PER_OP", 0)
    return reading


def refused_sizes(function, *args):
    """The budget and the free memory that the refusal names."""
    with pytest.raises(ValueError, match="too small") as refusal:
        function(*args)
    sizes = re.search(r'memory_budget="auto" \((\S+) of the (\S+) free', str(refusal.value))
    return [parse_budget(size).size for size in sizes.groups()]


def test_it_recomputes_only_when_memory_is_short(free):
    x = normal(1024, 8)
    roomy = tf.function(ms.checkpoint_gradients(gradient_step(mlp()), memory_budget="auto"))
    assert not recomputed_ops(roomy, x)
    free.return_value = 14 * 1024 * 8 * 4
    assert_same_when_rewritten(lambda: gradient_step(mlp()), x, memory_budget="auto")


@pytest.mark.parametrize(
    ("onednn", "is_short", "is_changed"),
    [(False, True, True), (False, False, False), (True, True, False)],
)
def test_the_allocator_is_changed_only_if_its_heaps_would_not_fit(
    free, monkeypatch, onednn, is_short, is_changed
):
    monkeypatch.setattr(internals, "uses_onednn", lambda: onednn)
    free.return_value = 14 * 1024 * 8 * 4 if is_short else 2**40
    step, x = gradient_step(mlp()), normal(1024, 8)
    ms.inspect(step, (x,), memory_budget="auto")
    assert not host.unmap_freed_blocks.called
    ms.checkpoint_gradients(step, memory_budget="auto")(x)
    assert host.unmap_freed_blocks.called == is_changed


@pytest.mark.parametrize("entry", ["inspect", "fit"])
def test_weights_and_optimizer_state_that_do_not_exist_yet_are_counted(free, entry):
    model = keras.Sequential([keras.layers.Dense(512, use_bias=False)])
    model.compile("adam", "mse")

    def unused_bytes():
        with tf.init_scope():
            variables = [v.value for v in (*model.variables, *model.optimizer.variables)]
            return 4 * MIB - sum(
                4 * v.shape.num_elements() for v in variables if v.is_initialized()
            )

    free.side_effect = unused_bytes
    x = tf.ones([1, 512])
    if entry == "fit":
        sizes = refused_sizes(ms.convert(model, memory_budget="auto").train_on_batch, x, x)
    else:
        sizes = refused_sizes(lambda: ms.inspect(model.train_step, ((x, x),), memory_budget="auto"))
    # The kernel and Adam's two moments take 1 MiB each.
    assert sizes == pytest.approx([MIB / devices.CPU.auto_overhead, MIB], rel=0.01)


def test_a_variable_that_gets_its_value_after_the_trace_is_counted(free):
    weights = []

    def step(x):
        if not weights:
            weights.append(tf.Variable(tf.ones([512, 512]) * x))
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(x @ weights[0])
        return tape.gradient(loss, weights)

    free.return_value = 2 * MIB
    sizes = refused_sizes(ms.checkpoint_gradients(step, memory_budget="auto"), tf.ones([1, 512]))
    assert sizes[1] == pytest.approx(MIB, rel=0.01)


def test_a_variable_may_be_an_argument(free):
    @ms.checkpoint_gradients(memory_budget="auto")
    def step(weight):
        with tf.GradientTape() as tape:
            loss = weight * weight
        return tape.gradient(loss, weight)

    assert step(tf.Variable(3.0)) == 6


def test_later_traces_keep_the_first_budget(free):
    model = ms.convert(mlp(2), memory_budget="auto")
    model.compile("adam", "mse")
    model.train_on_batch(np.ones((8, 8)), np.ones((8, 8)))
    free.return_value = 0  # The allocator holds what the first step freed.
    assert np.isfinite(model.train_on_batch(np.ones((3, 8)), np.ones((3, 8))))
    assert free.call_count == 1


def test_a_refusal_gives_the_figures_and_is_not_remembered(free):
    step, x = ms.checkpoint_gradients(gradient_step(mlp(2)), memory_budget="auto"), normal(1024, 8)
    free.return_value = (32 + 30) * 1024  # The input is the first 32 KiB.
    assert refused_sizes(step, x) == [20 * 1024, 30 * 1024]
    free.return_value = 64 * MIB
    assert len(step(x)) == 4


@pytest.mark.parametrize("is_inside", [False, True])
def test_replicas_on_one_host_share_it(free, is_inside):
    strategy = two_replicas()
    with strategy.scope():
        step = gradient_step(mlp(2))
    decorate = ms.checkpoint_gradients(memory_budget="auto")
    inner = decorate(step) if is_inside else step

    def run():
        return strategy.run(inner, (tf.ones([1024, 8]),))

    free.return_value = 60 * 1024
    assert refused_sizes(tf.function(run if is_inside else decorate(run))) == [20 * 1024, 30 * 1024]


def test_workers_on_one_host_share_it():
    cluster = tf.train.ClusterSpec({"chief": ["a:1"], "worker": ["a:2", "b:1"], "ps": ["b:2"]})
    for index, expected in enumerate([2, 1]):
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            cluster, task_type="worker", task_id=index
        )
        with mock.patch.object(tf.distribute, "get_strategy") as strategy:
            strategy().cluster_resolver = resolver
            assert auto_budget._workers_on_this_host() == expected


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: ms.layers.LSTM(4, **options),
        lambda **options: ms.scan(lambda h, x: (h, x), 0.0, tf.ones([3]), **options),
        lambda **options: ms.while_loop(lambda i: i < 3, lambda i: [i + 1], [0], **options),
    ],
)
def test_layers_and_loops_point_to_the_step(make):
    with pytest.raises(ValueError, match=r"'auto' is for a whole step.*convert"):
        make(memory_budget="auto")


SPARE_BYTES = 768 * MIB


def deep_model():
    """Stock keeps 49 activations of 16 MiB."""
    model = mlp(49, 32)
    model.compile("adam", "mse")
    return model, normal(131_072, 32)


def two_losses(model, x):
    return [float(model.train_on_batch(x, x)) for _ in range(2)]


def stock_need_and_losses():
    """The need is what is alive between the two passes."""
    model, x = deep_model()
    host.release_freed_memory()
    resting = host.resident_bytes()
    with tf.GradientTape() as tape:
        y = model(x)
    host.release_freed_memory()
    need = host.resident_bytes() - resting
    del tape, y
    return need, two_losses(model, x)


def losses_under(limit):
    (model, x), process = deep_model(), psutil.Process()
    ms.convert(model, memory_budget="auto")
    used = getattr(process.memory_info(), {"RLIMIT_AS": "vms", "RLIMIT_DATA": "data"}[limit])
    process.rlimit(getattr(psutil, limit), (used + SPARE_BYTES,) * 2)
    return two_losses(model, x)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces these limits.")
def test_it_trains_under_a_limit_that_is_less_than_stock_needs():
    # Stock's need is measured. Under the limit it may crash, which would not show why it failed.
    need, expected = processes.call(stock_need_and_losses)
    assert need > SPARE_BYTES
    for limit in ("RLIMIT_AS", "RLIMIT_DATA"):
        assert processes.call(losses_under, limit) == pytest.approx(expected, rel=1e-5)


def growth_when_told_of(free_bytes):
    """A container's limit is on resident memory, and a test cannot set one."""
    # Chunks of the batch would stay far below the limit, and so not test the margin.
    model, x = ms.convert(mlp(48, 32), memory_budget="auto", chunking=False), normal(131_072, 32)
    model.compile("adam", "mse")
    host.release_freed_memory()
    ceiling = host.resident_bytes() + free_bytes
    headroom.physical_bytes = lambda: ceiling - host.resident_bytes()
    host.reset_peak_resident()
    for _ in range(3):
        model.train_on_batch(x, x)
    return host.peak_resident_bytes() - ceiling + free_bytes


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux records the peak.")
@pytest.mark.parametrize("onednn", "01")
def test_the_process_stays_within_the_free_memory_on_default_allocators(onednn):
    # The plain step's activations alone are 768 MiB.
    growth = processes.call(growth_when_told_of, 700 * MIB, env={"TF_ENABLE_ONEDNN_OPTS": onednn})
    assert 300 * MIB < growth < 700 * MIB
