"""A step that misses only the margin of memory_budget="auto" runs, with a warning."""

import pytest
import tensorflow as tf

import tf_memsave as ms
from tests.steps import assert_close, gradient_step, mlp, normal
from tf_memsave._measuring import headroom, host
from tf_memsave._schedule.budget import parse_budget


@pytest.mark.parametrize("jit_compile", [False, True])
def test_it_is_refused_only_beyond_the_free_memory(monkeypatch, jit_compile):
    step, x = gradient_step(mlp(2)), normal(1024, 8)

    def run(memory_budget, free=0):
        monkeypatch.setattr(headroom, "physical_bytes", lambda: free + x.numpy().nbytes)
        ours = ms.checkpoint_gradients(step, memory_budget=memory_budget)
        return tf.function(ours, jit_compile=jit_compile)(x)

    monkeypatch.setattr(host, "unmap_freed_blocks", lambda _: None)
    with pytest.raises(ValueError, match="smallest budget that works") as refusal:
        run(1)
    smallest = parse_budget(str(refusal.value).split("works is ")[1].split(". ")[0]).size
    with pytest.warns(UserWarning, match="runs on that plan, but with little margin"):
        assert_close(run("auto", smallest), step(x))
    with pytest.raises(ValueError, match=r'"auto".* is too small'):
        run("auto", smallest // 2)
