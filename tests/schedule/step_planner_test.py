"""The step planner on chains of layers, against brute force."""

import itertools
import random

import pytest

from tf_memsave._schedule.steps import memory
from tf_memsave._schedule.steps.dataflow import Dataflow, Kind, Node, Origin, Value
from tf_memsave._schedule.steps.planner import StepPlanner, Strategy, burden


def chain(sizes, costs, marked=()):
    """Layer i makes `h[i]` from `h[i - 1]`, and its gradient reads `h[i - 1]` again."""
    h = [Value(size, f"h{i}") for i, size in enumerate([0, *sizes])]
    nodes = [
        Node(f"f{i}", (h[i - 1],), (h[i],), Kind.PRODUCT, cost, recomputable=True)
        for i, cost in enumerate(costs, 1)
    ]
    gradient = Value(1, "d")
    nodes.append(Node("seed", (h[-1],), (gradient,), gradient_call=0, seeds_gradient=True))
    for i in range(len(sizes), 0, -1):
        inputs, gradient = (gradient, h[i - 1]), Value(1, "d")
        nodes.append(Node(f"b{i}", inputs, (gradient,), cost=2 * costs[i - 1], gradient_call=0))
    return Dataflow(nodes, frozenset([gradient]), frozenset(h[i] for i in marked))


def peak_of(nodes):
    """Counts the live bytes at each node, the slow way."""
    return max(
        sum(
            value.size
            for made, maker in enumerate(nodes[: at + 1])
            for value in maker.outputs
            if made == at or any(value in later.inputs for later in nodes[at:])
        )
        for at in range(len(nodes))
    )


def one_level_plans(sizes, costs):
    """The peak and extra cost of every way to keep some of `h` and recompute the rest once."""
    count, sizes, costs = len(sizes), [0, *sizes], [0, *costs]
    for flags in itertools.product([True, False], repeat=count - 1):
        h = [Value(size) for size in sizes]
        nodes = [Node(i, (h[i - 1],), (h[i],)) for i in range(1, count + 1)]
        at_hand = {i: h[i] for i, is_kept in enumerate([True, *flags]) if is_kept}
        gradient, extra = Value(1), 0
        nodes.append(Node("seed", (h[-1],), (gradient,)))
        for i in reversed(range(count)):
            for j in range(max(k for k in at_hand if k <= i) + 1, i + 1):
                at_hand[j], extra = Value(sizes[j]), extra + costs[j]
                nodes.append(Node(j, (at_hand[j - 1],), (at_hand[j],)))
            inputs, gradient = (gradient, at_hand[i]), Value(1)
            nodes.append(Node("back", inputs, (gradient,)))
        yield peak_of(nodes), extra


def random_chain(seed):
    rng = random.Random(seed)
    return [1000 * rng.randint(2, 6) for _ in range(8)], [rng.randint(1, 9) for _ in range(8)]


def assert_can_run(nodes, dataflow):
    made = {dataflow.nodes[0].inputs[0]}
    originals = {node.op: node for node in dataflow.nodes}
    for node in nodes:
        assert made.issuperset(node.inputs)
        assert [v.tensor for v in node.inputs] == [v.tensor for v in originals[node.op].inputs]
        made.update(node.outputs)
    assert [n.op for n in nodes if n.origin is Origin.TRACED] == list(originals)


# The planner assumes that a stretch is run again to its very end, although its last tensor is kept.
# So it may take the memory of one layer more than the best plan does.


@pytest.mark.parametrize("seed", range(8))
def test_a_budget_is_met_and_the_recomputation_is_near_the_least(seed):
    sizes, costs = random_chain(seed)
    dataflow, plans = chain(sizes, costs), list(one_level_plans(sizes, costs))
    planner = StepPlanner(dataflow, Strategy.MEMORY)
    assert planner.unchanged.peak == max(peak for peak, _ in plans)
    ours = best = 0
    for budget in sorted({peak + 500 for peak, _ in plans}):
        plan = planner.within(budget)
        assert_can_run(plan.usage.nodes, dataflow)
        assert plan.peak == peak_of(plan.usage.nodes) <= budget
        ours += planner.within(budget + max(sizes)).extra_cost
        best += min(extra for peak, extra in plans if peak <= budget)
    assert ours <= best


@pytest.mark.parametrize("seed", range(8))
def test_the_default_is_near_the_best_plan_of_one_extra_pass(seed):
    sizes, costs = random_chain(seed)
    plan = StepPlanner(chain(sizes, costs), Strategy.MEMORY).by_default()
    plans, plain = one_level_plans(sizes, costs), 3 * sum(costs)
    best = min(burden(peak + max(sizes), plain + extra) for peak, extra in plans)
    assert burden(plan.peak, plain + plan.extra_cost) <= best
    assert plan.extra_cost <= sum(costs)


def test_the_exact_order_of_recomputation_between_marks():
    dataflow = chain([1000] * 9, [1] * 9, marked=[3, 6])
    plan = StepPlanner(dataflow, Strategy.MARKED).by_default()
    order = " ".join(node.op + "'" * (node.origin is Origin.CLONE) for node in plan.usage.nodes)
    assert order == "f1 f2 f3 f4 f5 f6 f7 f8 f9 seed b9 b8 b7 f4' f5' b6 b5 b4 f1' f2' b3 b2 b1"


def test_an_elementwise_op_writes_over_an_input_that_dies():
    a, b, c = Value(100, "a"), Value(100, "b"), Value(100, "c")
    nodes = [
        Node("make", (), (a,)),
        Node("a is read again", (a,), (b,), Kind.ELEMENTWISE),
        Node("both die", (a, b), (c,), Kind.ELEMENTWISE),
    ]
    assert memory.simulate(nodes, [c]).levels == [100, 200, 200]


def test_branches_that_run_side_by_side_add_up_their_peaks():
    source, nodes = Value(0), []
    for _ in range(3):
        wide = Value(100)
        nodes += [
            Node("widen", (source,), (wide,), cost=1),
            Node("sum", (wide,), (Value(1),), cost=1),
        ]
    assert memory.simulate(nodes, ()).peak == 101
    assert memory.peak_side_by_side(nodes) == 303


@pytest.mark.parametrize("seed", range(5))
def test_a_chain_has_nothing_to_run_side_by_side(seed):
    rng = random.Random(seed)
    nodes = chain(*([rng.randint(1, 50) for _ in range(6)] for _ in range(2))).nodes
    assert memory.peak_side_by_side(nodes) == peak_of(nodes)
