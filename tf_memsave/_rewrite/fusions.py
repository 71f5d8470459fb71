"""Keeps gates from coming between two ops that oneDNN merges into one after our rewrite.

If the second op waited for the first, the merged op would wait for itself. oneDNN's layout pass
merges Pad into a convolution, BiasAdd into a convolution, and BiasAddGrad into the product that
reads the same gradient, and looks for no such cycle. It merges two ops only if they have the same
control inputs. The other fusions need no help. Grappler's remapper and oneDNN's fusion of
transposes remove no op that anything else waits for, and the workspace from a pooling op to its
gradient follows an edge that is already there.
"""

import collections
from collections.abc import Sequence

import tensorflow as tf

from tf_memsave._ops import traits
from tf_memsave._ops.record import Trait
from tf_memsave._schedule.steps.dataflow import Kind, Node, Value
from tf_memsave._tf import gradients, internals


def kept_together(windows: Sequence[Sequence[Node]]) -> list[list[Node]]:
    """The windows, with each op that may be merged put off until the window of its partner."""
    window_of = {node: index for index, window in enumerate(windows) for node in window}
    maker = {value: node for node in window_of for value in node.outputs}
    partners = _partners(list(window_of))
    is_settled = False
    while not is_settled:
        is_settled = True
        for node, index in window_of.items():
            sources = (maker[value] for value in node.inputs if value in maker)
            latest = max((window_of[n] for n in (*sources, *partners[node])), default=index)
            if latest > index:
                window_of[node], is_settled = latest, False
    moved: list[list[Node]] = [[] for _ in windows]
    for node, index in window_of.items():
        moved[index].append(node)
    return [window for window in moved if window]


def gate(earlier: Sequence[tf.Operation], name: str) -> tf.Operation:
    """An op that runs after all of `earlier`, for `ordering.behind` and `hold_back`."""

    def end_of(op: tf.Operation) -> tf.Operation:
        if not traits.has(op, Trait.FUSED_INTO_PRODUCT):
            return op
        with tf.device(op.device):  # Grappler fuses no op that has a control edge.
            return tf.identity(op.outputs[0], f"{name}/done").op

    with tf.control_dependencies([*map(end_of, earlier)]):
        return tf.no_op(name)


def input_to_gate(product: Node) -> Value:
    """The input through which `product` waits, since a control edge would keep it from merging.

    Grappler may turn a gated input into such an edge, after its own fusions but before oneDNN's.
    It leaves the edge on a constant, such as the filter's shape.
    """
    return product.inputs[int(product.op.type == "Conv2DBackpropFilter")]


def must_not_wait(node: Node) -> bool:
    """A BiasAddGrad that is not merged sums in its own dtype, where bfloat16 loses most terms."""
    return node.op.type == "BiasAddGrad"


def may_be_regrouped(node: Node) -> bool:
    """Grappler makes `d * (y * scale)` of `(d * y) * scale`.

    The new product reads no gradient, so unless `y` comes through a gate it runs in the forward
    pass and is kept. A control edge would be dropped as redundant.
    """
    if node.op.type != "Mul" or node.gradient_call is None:
        return False
    neighbours = [*node.op.outputs[0].consumers(), *(x.op for x in node.op.inputs)]
    return any(op.type == "Mul" for op in neighbours)


def ungrouped(factor: tf.Tensor) -> tf.Tensor:
    """`factor`, through an op that Grappler neither removes nor regroups products across."""
    return tf.ensure_shape(factor, factor.shape) if factor.shape.rank else factor


def keep_strangers_apart(ops: Sequence[tf.Operation]) -> None:
    """Has each filter's gradient, and its own bias's, read an op that has no other output."""
    for op in ops:
        if op.type == "Conv2DBackpropFilter":
            gradient = op.inputs[2]
            readers = [op, *(own for own in gradient.consumers() if own.type == "BiasAddGrad")]
            with op.graph.as_default(), internals.without_control_dependencies(op.graph):
                alone = gradients.by_itself(gradient)
            for reader in readers if alone is not gradient else ():
                internals.update_input(reader, len(reader.inputs) - 1, alone)


def _partners(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """For each node, those that it may be merged into. Grappler may remove the views between."""
    viewed: dict[Value, Value] = {}
    readers: dict[Value, list[Node]] = collections.defaultdict(list)
    for node in nodes:
        sources = [viewed.get(value, value) for value in node.inputs]
        if node.kind is Kind.VIEW:
            viewed.update(dict.fromkeys(node.outputs, sources[0]))
        elif node.kind is Kind.FORWARDING:
            viewed.update(zip(node.outputs, sources))
        elif node.kind is not Kind.SHAPE:
            for source in sources:
                readers[source].append(node)
    partners: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        if node.op.type == "BiasAddGrad":
            siblings = readers[viewed.get(node.inputs[0], node.inputs[0])]
            partners[node] = [other for other in siblings if other.kind is Kind.PRODUCT]
        elif node.outputs and len(only := readers[node.outputs[0]]) == 1:
            is_padding = node.op.type == "Pad" and traits.has(only[0].op, Trait.CONVOLUTION)
            is_biased = traits.has(node.op, Trait.CONVOLUTION) and only[0].op.type == "BiasAdd"
            partners[node] = only if is_padding or is_biased else []
    return partners
