"""What a call, a branch or a loop contains, and which variables an op uses."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_memsave._tf import internals

CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
BRANCHES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
LOOPS = frozenset({"While", "StatelessWhile"})
COMPOUND = CALLS | BRANCHES | LOOPS
# Comparison -> the operand that must stay the smaller, and whether it may equal the other.
COMPARISONS = {
    "Less": (0, False),
    "LessEqual": (0, True),
    "Greater": (1, False),
    "GreaterEqual": (1, True),
}


def is_dense(tensor: tf.Tensor) -> bool:
    return tensor.dtype not in (tf.variant, tf.resource)


def has_custom_gradient(op: tf.Operation) -> bool:
    if op.type in CALLS:
        return False
    return internals.gradient_override(op) is not None or internals.has_mapped_gradient(op)


def subgraphs(op: tf.Operation) -> list[tf.Graph]:
    """The graphs that a call, a branch or a loop runs; none for any other op."""
    if op.type in CALLS:
        return [internals.library_function(op.graph, op.get_attr("f").name).graph]
    if op.type in BRANCHES:
        return internals.branch_graphs(op)
    if op.type in LOOPS:
        return internals.loop_graphs(op)
    return []


def operands(op: tf.Operation) -> Sequence[tf.Tensor]:
    """The inputs of `op` that become the inputs of its subgraphs."""
    return op.inputs[1:] if op.type in BRANCHES else op.inputs


def leaves(op: tf.Operation) -> Iterator[tf.Operation]:
    """`op` itself, or every plain op inside it."""
    graphs = subgraphs(op)
    if not graphs:
        yield op
    for graph in graphs:
        for inner in graph.get_operations():
            yield from leaves(inner)


def origin(handle: tf.Tensor) -> tf.Tensor:
    """The tensor that a resource handle is a copy of, within its own graph."""
    while handle.op.type in LOOPS or handle.op.type in ("Identity", "IdentityN"):
        handle = handle.op.inputs[handle.value_index]
    return handle


def handle_users(
    op: tf.Operation, labels: Mapping[int, Any]
) -> Iterator[tuple[tf.Operation, Any | None]]:
    """Yields the leaves of `op`, each with the label of the resource that is its first input.

    `labels` maps the `id` of handles in the graph of `op` to anything.
    """

    def label(tensor: tf.Tensor) -> Any | None:
        return labels.get(id(origin(tensor))) if tensor.dtype == tf.resource else None

    graphs = subgraphs(op)
    if not graphs:
        yield op, label(op.inputs[0]) if op.inputs else None
    for graph in graphs:
        inner_labels = {id(inner): label(outer) for inner, outer in zip(graph.inputs, operands(op))}
        for inner in graph.get_operations():
            yield from handle_users(inner, inner_labels)


def flat_attrs(op: tf.Operation) -> tuple[Any, ...]:
    """The attributes of `op` as a tape holds them: name, value, name, value."""
    return tuple(x for attr in op.op_def.attr for x in (attr.name, op.get_attr(attr.name)))


def record(op: tf.Operation) -> None:
    """Shows an op to the active tapes, as its Python wrapper would have."""
    if op.inputs and op.outputs and internals.is_any_tape_active():
        internals.record_gradient(op.type, list(op.inputs), flat_attrs(op), op.outputs)


def ancestors(tensors: Iterable[tf.Tensor]) -> set[tf.Operation]:
    found, pending = set(), [tensor.op for tensor in tensors]
    while pending:
        if (op := pending.pop()) not in found:
            found.add(op)
            pending += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    return found
