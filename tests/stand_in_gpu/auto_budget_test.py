"""`memory_budget="auto"` reads the GPU's allocator."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

import tf_memsave as ms
from tests.stand_in_gpu.device import on_stand_in, start_growing_pool, usage_of
from tests.stand_in_gpu.support import assert_close
from tests.steps import gradient_step, mlp, normal
from tf_memsave._analysis.notes import GraphNotes
from tf_memsave._budget.auto_budget import AutoBudget
from tf_memsave._schedule import devices

LIMIT = 16 * 2**30


@pytest.mark.slow
@on_stand_in
def test_the_step_fits_what_other_tensors_have_left():
    step, x = gradient_step(mlp(24, 8)), normal(4096, 8)
    plain = usage_of(tf.function(step), x)
    roomy = ms.inspect(step, (x,), memory_budget="auto")
    assert 0.8 * LIMIT < roomy.budget_bytes < 0.9 * LIMIT
    assert roomy.extra_compute == 0

    devices.GPU = dataclasses.replace(devices.GPU, auto_runtime_bytes=0)  # Only in this process.
    left = plain.peak_bytes // 2
    to_fill = LIMIT - left - tf.config.experimental.get_memory_info("GPU:0")["current"]
    # Never written to, so they take none of the host's memory.
    ballast = [
        tf.raw_ops.Empty(shape=[to_fill // 64], dtype=tf.float32, init=False) for _ in range(16)
    ]
    ours = usage_of(ms.checkpoint_gradients(step, memory_budget="auto"), x)
    assert 0.5 * left < ours.peak_bytes < left
    assert_close(ours.result, plain.result)
    with pytest.raises(ValueError, match=r'"auto" \(.* free on GPU:0\) is too small'):
        ms.inspect(step, (tf.TensorSpec([8 * 4096, 8]),), memory_budget="auto", chunking=False)
    with tf.device("/CPU:0"):
        assert ms.inspect(step, (x,), memory_budget="auto").budget_bytes > 10 * left
    del ballast


def _untouched(size):
    return tf.raw_ops.Empty(shape=[size // 256, 64], dtype=tf.float32, init=False)


def _compiled_auto_budget():
    found = []

    def step(x):
        found.append(AutoBudget().resolve(GraphNotes(tf.compat.v1.get_default_graph())))
        return x

    tf.function(step, jit_compile=True).get_concrete_function(tf.TensorSpec([]))
    return found[0].size


@on_stand_in
def test_a_pool_that_grows_has_one_block_for_a_compiled_step():
    """XLA takes its temporaries as one block, and the pool's regions never merge."""
    tf.config.experimental.set_memory_growth(tf.config.list_physical_devices("GPU")[0], True)
    random, shares = np.random.default_rng(0), []
    for total in np.geomspace(2**26, 0.6 * LIMIT, 30):
        start_growing_pool()
        sizes = random.dirichlet(np.ones(random.integers(4, 40))) * total / 3
        weights = [_untouched(int(size)) for size in sizes for _ in range(3)]  # With Adam's state.
        budget = _compiled_auto_budget()
        assert _untouched(budget).shape[0] == budget // 256
        shares.append(budget / (LIMIT - total))
        del weights
    for count, activation in (24, 200 * 2**20), (48, 2**27):
        start_growing_pool()  # As in a first eager call, weights are made between activations.
        weights = [_untouched(size) for _ in range(count) for size in (2**24, activation)][::2]
        budget = _compiled_auto_budget()
        assert _untouched(budget).shape[0] == budget // 256
        del weights
    assert shares[0] > 0.8 and np.median(shares) > 0.7
