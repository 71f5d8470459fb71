"""Says which layer or metric an op belongs to, and which line of the user's code made it."""

import contextlib
import os
import re

import keras
import tensorflow as tf

from tf_memsave import _checks
from tf_memsave._analysis.notes import GraphNotes
from tf_memsave._ops import traits
from tf_memsave._ops.record import Trait
from tf_memsave._schedule.steps.dataflow import Dataflow, Value
from tf_memsave._tf import internals

_GRADIENT_SCOPES = re.compile(r"^(gradient_tape/)+")
_OWN_SCOPES = re.compile(r"(^|/)memsave_.*")
_LOSS_SCOPE = re.compile(r"compile_loss(?:_\d+)?/([^/]+)")
_LIBRARIES = (
    contextlib.__file__,
    *(os.path.dirname(path) + os.sep for path in (tf.__file__, keras.__file__, _checks.__file__)),
)
# A sum of gradients has no scope. It is named after a term, looked for this many ops back.
_MOST_OPS_BACK = 4


class Owners:
    """The names that the user knows. A scope would not do: "dense_1" may be a call of "dense"."""

    def __init__(self, notes: GraphNotes, dataflow: Dataflow) -> None:
        """`dataflow` is the step as it was traced."""
        self._scopes = notes.layer_scopes
        self._backward = {node.op for node in dataflow.nodes if node.gradient_call is not None}
        self._metrics = _metric_ops(notes, dataflow)

    def layers(self, op: tf.Operation) -> list[keras.Layer]:
        """The layers that were being called, the outermost first."""
        parts = self._scope(op).split("/")
        scopes = ("/".join(parts[:end]) for end in range(1, len(parts) + 1))
        return [self._scopes[scope] for scope in scopes if scope in self._scopes]

    def metric(self, op: tf.Operation) -> str | None:
        return None if self.layers(op) else self._metrics.get(op)

    def name(self, op: tf.Operation) -> str:
        """The path of the layer within its model, else the metric, else the name scope."""
        if layers := self.layers(op):
            is_in_model = len(layers) > 1 and isinstance(layers[0], keras.Model)
            return "/".join(layer.name for layer in layers[is_in_model:])
        if (metric := self.metric(op)) is not None:
            return f"metric {metric}"
        scope = _OWN_SCOPES.sub("", self._scope(op))
        return f"loss {loss[1]}" if (loss := _LOSS_SCOPE.match(scope)) else scope

    def _scope(self, op: tf.Operation) -> str:
        for _ in range(_MOST_OPS_BACK):
            if "/" in op.name or op not in self._backward or not op.inputs:
                break
            op = op.inputs[0].op
        return _GRADIENT_SCOPES.sub("", op.name).rpartition("/")[0]


def source(op: tf.Operation) -> str:
    """The innermost line of the user's code that made `op`."""
    for frame in reversed(list(op.traceback or ())):
        if not frame.filename.startswith(_LIBRARIES) and not frame.filename.startswith("<frozen"):
            return f"{os.path.basename(frame.filename)}:{frame.lineno}"
    return ""


def after_gradients(dataflow: Dataflow) -> set[Value]:
    """The gradients, and all that is made of them."""
    found: set[Value] = set()
    for node in dataflow.nodes:
        if node.gradient_call is not None or not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def _metric_ops(notes: GraphNotes, dataflow: Dataflow) -> dict[tf.Operation, str]:
    """Metrics open no scope. Their ops are those that only lead to an update of their variables."""
    holders = _holders_of_state(notes.graph)
    trained = after_gradients(dataflow)
    targets = {id(tensor) for call in notes.calls for tensor in call.targets}
    for_training = {v for node in dataflow.nodes for v in node.outputs if id(v.tensor) in targets}
    names: dict[Value, str] = {}
    found = {}
    for node in reversed(dataflow.nodes):
        data = [value for value in node.inputs if value.tensor is not None]
        if not trained.isdisjoint(node.outputs) or not for_training.isdisjoint(node.outputs):
            for_training.update(data)
            continue
        own = [names[value] for value in node.outputs if value in names]
        if trained.isdisjoint(data) and not traits.has(node.op, Trait.READS_VARIABLE):
            own += [holders[id(value.tensor)] for value in data if id(value.tensor) in holders]
        if own:
            found[node.op] = own[0]
            names.update(dict.fromkeys(data, own[0]))
    return found


def _holders_of_state(graph: tf.Graph) -> dict[int, str]:
    """By `id` of its handle in `graph`, what each untrained variable is of: "accuracy/total:0"."""
    variables = [v for v in internals.variables_used(graph) if not hasattr(v, "values")]
    names = {id(v.handle): v.name.split("/")[-2:-1] for v in variables if not v.trainable}
    captures = getattr(graph, "captures", ())
    return {id(inner): names[id(outer)][0] for outer, inner in captures if names.get(id(outer))}
