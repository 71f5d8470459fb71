"""Tells the planner of the tensors that XLA:GPU computes inside other kernels and never stores.

A normalisation and its gradient have several of them at once. Counted in full, they would hide how
low the rest of the step could be brought.
"""

import collections
from collections.abc import Container, Sequence

from tf_memsave._ops import traits
from tf_memsave._ops.record import Trait
from tf_memsave._schedule import costs
from tf_memsave._schedule.steps.dataflow import Kind, Node, Schedule, Value


def leave_out_fused(nodes: Schedule, results: Container[Value]) -> None:
    """Makes each such tensor a view of its first operand, or else gives it no size."""
    readers = collections.defaultdict(list)
    for node in (node for node in nodes if node.kind is not Kind.SHAPE):
        for value in node.inputs:
            readers[value].append(node)
    for node in filter(_is_pointwise, nodes):
        value, own = node.outputs[0], readers[node.outputs[0]]
        if value in results or not all(_is_pointwise(n) or _reduces(n) for n in own):
            continue
        large = [x for x in node.inputs if x.size > costs.BROADCAST_SHARE * value.size]
        is_only_summed = _is_read_at_once(node, own) and all(map(_reduces, own))
        is_repeated = len(large) == 1 and _is_quick(node)
        has_like_operand = node.kind is Kind.ELEMENTWISE and node.inputs[0].size == value.size
        if not large and _is_read_at_once(node, own):
            value.size = 0
        elif has_like_operand and (is_only_summed or is_repeated):
            node.kind = Kind.VIEW


def _is_pointwise(node: Node) -> bool:
    return node.kind in (Kind.ELEMENTWISE, Kind.SUM) or traits.has(node.op, Trait.BROADCASTS)


def _reduces(node: Node) -> bool:
    return traits.has(node.op, Trait.SUMS)


def _is_quick(node: Node) -> bool:
    """XLA repeats such an op in each of its readers."""
    return node.recomputable and not traits.has(node.op, Trait.SLOW)


def _is_read_at_once(node: Node, readers: Sequence[Node]) -> bool:
    """No plan comes between the ops of a backward pass and their readers in it."""
    call = node.gradient_call
    return call is not None and all(reader.gradient_call == call for reader in readers)
