"""Drops the tensors that a few cheap ops can rebuild from tensors that stay."""

import dataclasses
import itertools

from tf_memsave._schedule import costs
from tf_memsave._schedule.steps.dataflow import Kind, Value
from tf_memsave._schedule.steps.recomputing import Recomputer
from tf_memsave._schedule.steps.rounds import Round


def cheap_tensors(round_: Round) -> list[Value]:
    """The saved tensors that can be rebuilt without a matrix product, cheapest per byte first."""
    price: dict[Value, float] = {}
    for node in round_.forward:
        for value in node.outputs:
            if value in round_.saved and value in round_.droppable:
                cost = _rebuilding_cost(round_, value, price)
                if cost is not None and cost <= round_.device.moving(
                    costs.CHEAP_PASSES * value.size
                ):
                    price[value] = cost / value.size
    return sorted(price, key=price.__getitem__)


def without(round_: Round, dropped: list[Value]) -> Round:
    """The round with each of `dropped` rebuilt just before the backward pass reads it."""
    products_before = list(
        itertools.accumulate(node.kind is Kind.PRODUCT for node in round_.forward)
    )
    recomputer = Recomputer(round_, (round_.saved & round_.droppable).difference(dropped))
    for node in round_.backward:
        near = {products_before[round_.position[v]] for v in recomputer.missing([node])}
        # Keep only the clones since the last product. Earlier ones are not read until much later.
        recomputer.run(node, lambda v, near=near: products_before[round_.position[v]] in near)  # type: ignore[misc]
    return dataclasses.replace(round_, backward=recomputer.nodes)


def _rebuilding_cost(round_: Round, value: Value, dropped: dict[Value, float]) -> float | None:
    """Without launches. None if it takes a product, or a large tensor that would be freed."""
    recipe = {round_.position[value]}
    pending = list(recipe)
    while pending:
        node = round_.forward[pending.pop()]
        if node.kind is Kind.PRODUCT or not node.recomputable or len(recipe) > costs.LONGEST_RECIPE:
            return None
        for source in round_.owners(node.inputs):
            stays = source in round_.saved and source not in dropped
            is_free = source.size <= round_.negligible or source in round_.results
            if not stays and not is_free and round_.position[source] not in recipe:
                recipe.add(round_.position[source])
                pending.append(round_.position[source])
    return sum(max(round_.forward[at].cost - round_.device.launch_seconds, 0) for at in recipe)
