"""Keeps dropout masks as bits. On a CPU, drawing one again takes as long as a large product."""

import dataclasses
from collections.abc import Container

from tf_memsave._schedule import costs
from tf_memsave._schedule.steps.dataflow import Node, Origin, Value
from tf_memsave._schedule.steps.rounds import Round


def packed(round_: Round, masks: Container[Value]) -> Round:
    """The round in which each of `masks` is read from its bits, which are never dropped."""
    unpacked: dict[Value, Value] = {}
    forward: list[Node] = []

    def reading_unpacked(node: Node) -> Node:
        return node.reading(unpacked.get(value, value) for value in node.inputs)

    for node in round_.forward:
        forward.append(reading_unpacked(node))
        for mask in (value for value in node.outputs if value in masks):
            bits = Value(mask.size // 8, mask.tensor, is_packed=True)
            unpacked[mask] = Value(mask.size, mask.tensor)
            cost = round_.device.moving(costs.PACKING_PASSES * mask.size)
            pack = Node(
                node.op, (mask,), (bits,), cost=cost, scratch=mask.size, origin=Origin.PACKING
            )
            unpack = dataclasses.replace(
                pack, inputs=(bits,), outputs=(unpacked[mask],), recomputable=True
            )
            forward += pack, unpack
    backward = [*map(reading_unpacked, round_.backward)]
    return dataclasses.replace(round_, forward=forward, backward=backward)
