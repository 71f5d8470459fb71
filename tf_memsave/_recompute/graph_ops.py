"""Ops of a graph whose gradients read copies of the forward tensors."""

from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf

from tf_memsave._ops import traits
from tf_memsave._ops.record import Trait
from tf_memsave._program.emitter import Emitter, Slot
from tf_memsave._recompute import call_order, gating
from tf_memsave._recompute.recording import Recording
from tf_memsave._recompute.replay import OutputRef, Region, Replayable, Source
from tf_memsave._tf import cloning, internals, operations
from tf_memsave._tf.gradients import Gradient, as_list, is_differentiable

_TAPE_ENTRY = "MemsaveRecomputed"


class GraphOp(Replayable):
    """An op of a graph that is being traced."""

    def __init__(
        self,
        region: Region,
        op: tf.Operation,
        sources: Sequence[Source],
        outputs: Sequence[tf.Tensor],
    ) -> None:
        # Asked now: with the tape outside the function, the gradient is traced in no XLA context.
        self._is_compiled = internals.in_xla_context()
        super().__init__(region, sources, outputs, gating.delay(self._is_compiled))
        self.op = op
        self.compares = traits.has(op, Trait.COMPARES_IN_GRADIENT)
        self._tokens = call_order.tokens()
        # A copy that no gradient turns out to read is pruned, and costs nothing.
        tensors = [*op.inputs, *outputs]
        self.mark_read(tensors, [True] * len(tensors))

    def take_over_tape_entry(self, recording: Recording, returned: Collection[int]) -> None:
        """Becomes the op's gradient on the active tapes."""
        if internals.is_watched(self.op.outputs) and (outputs := self.taped_outputs(returned)):
            inputs = recording.tape_inputs(self, self.op.inputs, self._tokens)
            internals.record_gradient(_TAPE_ENTRY, inputs, (self,), outputs)

    def taped_outputs(self, returned: Collection[int]) -> list[tf.Tensor]:
        return list(self.op.outputs)

    def __call__(self, op: tf.Operation, *gradients: Gradient) -> Sequence[Gradient]:
        return self.backward(op.outputs, gradients, skipped=())

    def backward(
        self, outputs: Sequence[tf.Tensor], gradients: Sequence[Gradient], skipped: Collection[int]
    ) -> Sequence[Gradient]:
        # `tf.gradients` passes an empty list for an output that has no gradient.
        gradients = [None if isinstance(g, list) else g for g in gradients]
        results = as_list(self.differentiate(outputs, gradients, skipped))
        for i, (source, result) in enumerate(zip(self.inputs, results)):
            if not isinstance(source, OutputRef) and i not in skipped:
                gating.unfinished.add(result)
        return results

    def differentiate(
        self, outputs: Sequence[tf.Tensor], gradients: Sequence[Gradient], skipped: Collection[int]
    ) -> Sequence[Gradient]:
        tensors, gradients = self.recall(gradients)
        if convolution := self._merged_convolution():
            convolution.recall_early(gradients)
        count, attrs = len(self.inputs), operations.flat_attrs(self.op)
        inputs, results = tensors[:count], tensors[count:]
        if self.compares:
            inputs, gradients = self._after(gradients, inputs)
            results = list(self.run(inputs))
        return internals.run_gradient_function(
            self.op.type, attrs, count, inputs, results, gradients, skipped, None
        )

    def run(self, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        copy = cloning.clone(self.op, inputs)
        # A second-order tape may differentiate with respect to the original: link the two.
        for original, result in zip(self.op.outputs, copy.outputs):
            internals.record_operation("Identity", [result], [original], lambda given: [given])
        return copy.outputs

    def _merged_convolution(self) -> Replayable | None:
        """The convolution whose filter gradient oneDNN merges with this op's bias gradient.

        A later replay would wait for the bias gradient, and the merged op then for itself.
        """
        if self._is_compiled or self.op.type != "BiasAdd":
            return None
        source = self.inputs[0]
        if isinstance(source, OutputRef) and self.op.inputs[0].op.type == "Conv2D":
            return source.producer
        return None

    def _after(
        self, gradients: Sequence[Gradient], inputs: list[tf.Tensor]
    ) -> tuple[list[tf.Tensor], list[Gradient]]:
        """`inputs` for running the op again once `gradients` exist, and the gradients to use."""
        waiting = [i for i, tensor in enumerate(inputs) if gating.can_wait(tensor, self.op)]
        gated, gradients = gating.after([inputs[i] for i in waiting], gradients, self._is_compiled)
        replaced = dict(zip(waiting, gated))
        return [replaced.get(i, tensor) for i, tensor in enumerate(inputs)], gradients


class CustomResults(GraphOp):
    """The `IdentityN` that returns the results of a `tf.custom_gradient`. It keeps its gradient."""

    def __init__(self, region: Region, op: tf.Operation, sources: Sequence[Source]) -> None:
        super().__init__(region, op, sources, op.outputs)
        self.expect_no_gradient()

    def survivor(self, position: int) -> tf.Tensor | None:
        # A copy in another graph loses the custom gradient, which a second derivative needs.
        is_elsewhere = tf.compat.v1.get_default_graph() is not self.op.graph
        return self.op.outputs[position] if is_elsewhere else None


class CompoundOp(GraphOp):
    """A loop, branch or call. Its results are kept, and its inside is traced again."""

    def __init__(self, region: Region, op: tf.Operation, sources: Sequence[Source]) -> None:
        super().__init__(region, op, sources, outputs=[])
        # A tape lists the outer tensors as a call's inputs, and our entry lists their placeholders.
        # Capturing them again tells the tape that these are the same.
        used = set(map(id, op.inputs))
        for outer, inner in list(getattr(op.graph, "captures", ())):
            if id(inner) in used:
                op.graph.capture(outer)
        self._variables = {
            i: _read(tensor) for i, tensor in enumerate(op.inputs) if tensor.dtype == tf.resource
        }

    def taped_outputs(self, returned: Collection[int]) -> list[tf.Tensor]:
        # Under a tape, a call also returns all that its own gradient would have read.
        used = [t for t in self.op.outputs if t.consumers() or id(t) in returned]
        return [t for t in used if t.dtype != tf.resource]

    def differentiate(
        self, outputs: Sequence[tf.Tensor], gradients: Sequence[Gradient], skipped: Collection[int]
    ) -> Sequence[Gradient]:
        tensors, gradients = self.recall(gradients)
        tensors = [self._variables.get(i, tensor) for i, tensor in enumerate(tensors)]
        tensors, gradients = self._after(gradients, tensors)
        # An input given twice gets a gradient for each use.
        tensors = [tf.identity(tensor) for tensor in tensors]
        inputs = [Slot(i) if i in self._variables else t for i, t in enumerate(tensors)]
        store = {Slot(i): tensors[i] for i in self._variables}
        later_inputs = list(self.op.inputs[len(inputs) :])  # Another gradient may have added some.
        wanted = [i for i, t in enumerate(tensors) if i not in skipped and _carries_gradient(t)]
        # A tape, not `tf.gradients`: a loop prepares for second order only if it sees two tapes.
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch([tensors[i] for i in wanted])
            results = Emitter({}, store).emit(self.op, inputs + later_inputs)
        pairs = [
            (results[output.value_index], gradient)
            for output, gradient in zip(outputs, gradients)
            if gradient is not None and _carries_gradient(output)
        ]
        found = {}
        if pairs and wanted:
            targets = [target for target, _ in pairs]
            seeds = [tf.convert_to_tensor(seed) for _, seed in pairs]
            sources = [tensors[i] for i in wanted]
            found = dict(zip(wanted, tape.gradient(targets, sources, seeds)))
        return [found.get(i) for i in range(len(inputs))] + [None] * len(later_inputs)


@tf.RegisterGradient(_TAPE_ENTRY)
def _tape_gradient(entry: Any, *gradients: Gradient) -> Sequence[Gradient]:
    [op] = entry.attrs
    results = op.backward(entry.outputs, gradients, entry.skip_input_indices or ())
    count = len(op.inputs)
    return [*results[:count], *[None] * (len(entry.inputs) - count)]


def _read(handle: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.ReadVariableOp(
        resource=handle, dtype=internals.variable_specs(handle)[0].dtype
    )


def _carries_gradient(tensor: tf.Tensor) -> bool:
    return is_differentiable(tensor.dtype) or tensor.dtype == tf.variant
