"""The search for regions and their chunks, against brute force."""

import itertools

import keras
import pytest
import tensorflow as tf

import tf_memsave as ms
from tests.steps import assert_close, gradient_step, mlp, normal
from tf_memsave._compiler import pipeline
from tf_memsave._compiler.goals import Goal
from tf_memsave._schedule import costs
from tf_memsave._schedule.steps.dataflow import Origin
from tf_memsave._tiling.regions import Along
from tf_memsave._tiling.sweeps import Keeping
from tf_memsave._tiling.tiler import Tiler

L, MiB = keras.layers, 2**20


def wide_blocks():
    """Each is a region of its own, since the normalisations between them mix the rows."""
    blocks = [
        [L.Dense(width, "tanh"), L.Dense(8), L.BatchNormalization()] for width in (2048, 1024, 512)
    ]
    return gradient_step(keras.Sequential([keras.Input((8,)), *itertools.chain(*blocks)]))


def searched(monkeypatch, step, spec, budget, look):
    """What `look` makes of the search's arguments and its result."""
    search, seen = pipeline.search, []

    def looking(analysis, options):
        size = analysis.notes.graph.num_operations()
        found = search(analysis, options)
        seen.append(look(analysis, options, found))
        assert analysis.notes.graph.num_operations() == size
        return found

    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "search", looking)
        tf.function(ms.checkpoint_gradients(step, memory_budget=budget)).get_concrete_function(spec)
    return seen[-1]


def beside_brute_force(analysis, options, found):
    """Its time, and the least of every choice of regions with every size of their chunks."""
    goal = Goal(analysis, analysis.capture({}), options)
    plain, tiler = goal.plan(), Tiler(analysis, goal.captured, has_budget=True)
    finder = tiler.finder(costs.LARGE_SHARES[0], Along.ANY)
    regions, candidates = finder.regions(tiler.seeds), [plain]
    assert len(regions) == 3
    for subset in itertools.chain(*(itertools.combinations(regions, n) for n in (1, 2, 3))):
        tiling = tiler.tiling(finder, subset, Keeping.REPEATED_PRODUCTS)
        requests = [tile.request for tile in tiling.tiles.values()]
        for choices in itertools.product(*(own.choices[:3] for own in requests)):
            for request, choice in zip(requests, choices):
                request.choices = (choice,)
            candidates.append(goal.plan(tiling, plain))
            # Taken now, since the requests change.
            candidates[-1] = candidates[-1].peak, candidates[-1].seconds
    candidates[0] = plain.peak, plain.seconds
    fitting = [seconds for peak, seconds in candidates if peak <= options.budget.size]
    return found.peak, found.seconds, min(fitting), len(found.outcomes[0].chunks)


def test_the_fastest_combination_that_fits_is_taken(monkeypatch):
    monkeypatch.setattr(costs, "EXTRA_TIME_TO_TRY_CHUNKS", 0)
    step, spec, times, regions = wide_blocks(), tf.TensorSpec([4096, 8]), [], []
    for budget in (12, 30, 60, 200):
        peak, seconds, least, count = searched(
            monkeypatch, step, spec, budget * MiB, beside_brute_force
        )
        assert peak <= budget * MiB
        assert seconds <= 1.02 * least
        times.append(seconds)
        regions.append(count)
    assert times == sorted(times, reverse=True)
    assert regions[0] == 3 and regions[-1] == 0 and {1, 2} & set(regions)


def test_the_report_says_why_chunks_were_passed_over():
    report = ms.inspect(gradient_step(mlp(128, 64)), (tf.TensorSpec([8192, 64]),))
    assert "Chunks are not used, because they would save too little" in report.advice


@pytest.mark.parametrize("rows", [1024, None])
def test_a_dropout_mask_is_kept_as_bits_and_not_drawn_again(monkeypatch, rows):
    def step():
        return gradient_step(mlp(8, 128, lambda: [L.Dropout(0.3)]))

    x, signature = normal(1024, 128), [tf.TensorSpec([rows, 128])]
    monkeypatch.setattr(costs, "SMALLEST_MASK_TO_PACK", 1)
    look = lambda analysis, options, found: found.outcomes[0].plan.usage.nodes
    nodes = searched(monkeypatch, step(), tf.TensorSpec([1024, 128]), None, look)
    assert sum(node.origin is Origin.PACKING for node in nodes) == 16
    assert not any(node.origin is Origin.CLONE and "Random" in node.op.type for node in nodes)
    ours = tf.function(ms.checkpoint_gradients(step()), input_signature=signature)(x)
    assert_close(ours, tf.function(step(), input_signature=signature)(x))
