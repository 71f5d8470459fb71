"""Follows the trace of a step, and plans each of its graphs as it is finished.

A trace is found through the graph being built and not through the thread, so it takes in the
step's replica threads and leaves other threads' traces alone.
"""

import contextlib
import dataclasses
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import tensorflow as tf

from tf_memsave._analysis.notes import GradientCall, GraphNotes
from tf_memsave._analysis.shapes import holds_numbers
from tf_memsave._compiler import pipeline
from tf_memsave._compiler.every_batch import BatchBudget
from tf_memsave._compiler.options import StepOptions
from tf_memsave._compiler.outcome import Outcome
from tf_memsave._loops import requests
from tf_memsave._report.advice import advice_for
from tf_memsave._schedule import costs
from tf_memsave._schedule.allocation import Allowance, Request
from tf_memsave._schedule.budget import Budget, format_size
from tf_memsave._schedule.steps.planner import Strategy
from tf_memsave._tf import internals
from tf_memsave._tf.hooks import own_work
from tf_memsave._trace import first_traces, retracing
from tf_memsave._trace.loops.loop_pass import LoopPass

_traces: dict[tf.Graph, "Trace"] = {}


class Keeper(Protocol):
    """Holds a step to its budget in the ways that outlast one trace."""

    def resolve(self, budget: Budget | None, notes: GraphNotes) -> Budget | None:
        """With "auto" as bytes, for the graph that `notes` are about to plan."""

    def forget(self) -> None:
        """Has the next trace read the free memory anew."""

    def allowances(self, budgets: Sequence[BatchBudget]) -> dict[Request, Allowance]:
        """Those of the loops that grow with the batch."""

    def restrain(self, budget: Budget | None, outcomes: Sequence[Outcome]) -> None:
        """Keeps the process's allocator from holding much more than the plans do."""


def current() -> "Trace | None":
    """The trace of the step that the calling code is part of."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None and graph not in _traces:
        graph = getattr(graph, "outer_graph", None)
    return _traces.get(graph)


def symbolic_tensors(structure: Any) -> list[tf.Tensor]:
    leaves = tf.nest.flatten(structure)
    leaves = [leaf.flow if isinstance(leaf, tf.TensorArray) else leaf for leaf in leaves]
    parts = [leaf for leaf in leaves if not isinstance(leaf, tf.Variable)]
    return [t for t in tf.nest.flatten(parts, expand_composites=True) if tf.is_symbolic_tensor(t)]


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Planning makes many small objects and no cycles, so the collector would only take time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Trace:
    """One trace of a step. Replicas that are inside the step at the same time share one.

    Attributes:
      outcomes: The plans of the graphs finished so far.
      routed_layers: The stock recurrent layers and plain loops that run on the loop engine, and
        the weights that are updated in rows.
      budget_bytes: What the user's budget comes to, if it could be applied.
      largest_weight: The bytes of the largest variable whose gradient has been taken.
      compiled_peak: What XLA allocates for the step, if it has been asked.
      xla_remark: What the user should know of how the budget fared under XLA.
    """

    def __init__(
        self, name: str, options: StepOptions | None, keeper: Keeper, *, rewrites: bool = True
    ) -> None:
        """With no `options`, those of the first decorator met hold."""
        self.name, self.keeper = name, keeper
        self.options = options or StepOptions()
        self.outcomes: list[Outcome] = []
        self.routed_layers: list[str] = []
        self.routes_layers = True
        self.budget_bytes: int | None = None
        self.compiled_peak: int | None = None
        self.xla_remark: str | None = None
        self._awaits_options = options is None
        self.takes_gradient = False
        self.largest_weight = 0
        graph = tf.compat.v1.get_default_graph()
        self.loop_pass = LoopPass(graph)
        self._root = GraphNotes(graph, graph.num_operations(), is_rewritten=rewrites)
        self._inner_batch: int | None = None
        self._notes_by_graph = {graph: self._root}
        self._inner_graphs: set[tf.Graph] = set()
        self._results: list[tf.Tensor] = []
        self._mark_names: set[str | None] = set()
        self._initializers: Sequence[tuple[tf.Variable, tf.Tensor]] = ()
        self._entered = 0
        self._batch: int | None = None
        self._differentiating: set[int] = set()

    def run(self, step: Callable[[], Any]) -> Any:
        """Calls `step` as part of this trace, which is finished when no caller is left."""
        graph = self._root.graph
        _traces[graph] = self
        self._entered += 1
        requests.collect(graph, self._root.stand_ins)
        if (replica := tf.distribute.get_replica_context()) and replica.num_replicas_in_sync > 1:
            self._root.replicas.add(tf.no_op().device)
        try:
            with own_work(False):
                result = self._replaceable(step())
            self._results += [t for t in symbolic_tensors(result) if t.graph is graph]
            if self._entered == 1:
                self._root.infers = not (self.takes_gradient or internals.is_any_tape_active())
                self._check_marks()
                values = (value for _, value in self._initializers)
                self._root.never_runs = first_traces.is_traced_again(graph, values)
                self._finish(self._root, self._results)
        finally:
            self._entered -= 1
            if not self._entered:
                del _traces[graph]
                requests.stop_collecting(graph)
        return result

    def run_inner(self, body: Callable[[], Any]) -> Any:
        """Traces a loop body, a branch or a function, and finishes it before it is put to use."""
        graph = tf.compat.v1.get_default_graph()
        self._inner_graphs.add(graph)
        try:
            result = body()
            result = self._replaceable(result) if graph in self._notes_by_graph else result
            if (notes := self._notes_by_graph.get(graph)) is not None:
                notes.batch = self._inner_batch or self._root.batch
                self._finish(notes, symbolic_tensors(result))
        finally:
            self._inner_graphs.remove(graph)
            self._notes_by_graph.pop(graph, None)
            requests.stop_collecting(graph)
        return result

    def _replaceable(self, result: Any) -> Any:
        """Hands the caller copies, so that the chunk pass can change where they come from."""

        def copied(leaf: Any) -> Any:
            if isinstance(leaf, tf.IndexedSlices):
                return tf.IndexedSlices(copied(leaf.values), leaf.indices, leaf.dense_shape)
            is_data = tf.is_symbolic_tensor(leaf) and holds_numbers(leaf)
            return tf.identity(leaf) if is_data and leaf.op.type != "Identity" else leaf

        has_tensors = self.options.may_chunk and symbolic_tensors(result)
        return tf.nest.map_structure(copied, result) if has_tensors else result

    def note_initializers(self, initializers: Sequence[tuple[tf.Variable, tf.Tensor]]) -> None:
        if tf.compat.v1.get_default_graph() is self._root.graph:
            self._initializers = initializers

    def note_layer(self, layer: Any) -> None:
        self._root.layer_scopes.setdefault(tf.get_current_name_scope(), layer)

    def note_inputs(self, inputs: Any) -> None:
        """Takes the batch size from the first of the step's arguments."""
        whole = [
            x for x in tf.nest.flatten(inputs) if isinstance(x, tf.SparseTensor | tf.RaggedTensor)
        ]
        lengths = [x.shape[0] for x in (*whole, *symbolic_tensors(inputs)) if x.shape.rank]
        if lengths and self._batch is None:
            self._batch = lengths[0]

    @property
    def batch(self) -> int | None:
        """The batch size, or the one to assume."""
        return self._batch or self._root.batch

    def note_tape(self) -> None:
        """An inner graph is planned only if it takes a gradient, so only then do its loops wait."""
        if (graph := tf.compat.v1.get_default_graph()) in self._inner_graphs:
            requests.collect(graph, self._notes(graph).stand_ins)

    def offer(self, options: StepOptions) -> None:
        """Takes the options of the outermost decorator, if the trace is still without any."""
        if self._awaits_options:
            self.options, self._awaits_options = options, False

    @property
    def is_finished(self) -> bool:
        return not self._entered

    def assume_shape(self, tensor: tf.Tensor, shape: tuple[int, ...]) -> None:
        notes = self._notes(tensor.graph)
        notes.assumed_shapes.setdefault(id(tensor), shape)
        if self._root.batch is None and tensor.shape[0] is None:
            self._root.batch = shape[0]

    def note_fit(self) -> None:
        self._root.is_fit = True

    def assumed_shape(self, tensor: tf.Tensor) -> tuple[int, ...] | None:
        return self._root.assumed_shapes.get(id(tensor))

    def note_mark(self, tensors: Sequence[tf.Tensor], name: str | None) -> None:
        self._mark_names.add(name)
        is_chosen = not self.options.names or name in self.options.names
        if self.options.strategy is Strategy.MARKED and is_chosen:
            for tensor in tensors:
                self._notes(tensor.graph).marked.append(tensor)

    @property
    def is_differentiating(self) -> bool:
        return threading.get_ident() in self._differentiating

    @contextlib.contextmanager
    def gradient_call(self, targets: Any, output_gradients: Any) -> Iterator[None]:
        """Notes the ops made meanwhile as a backward pass. Their names would not tell."""
        graph = tf.compat.v1.get_default_graph()
        start = len(graph.get_operations())
        self._differentiating.add(threading.get_ident())
        try:
            yield
        finally:
            self._differentiating.remove(threading.get_ident())
        ops = graph.get_operations()
        is_replica = tf.distribute.get_strategy().num_replicas_in_sync > 1 and len(ops) > start
        device = ops[start].device if is_replica else None
        # Other replicas may have had their turn meanwhile.
        made = [op for op in ops[start:] if device in (None, op.device)]
        call = GradientCall(
            start, made, device, *map(symbolic_tensors, (output_gradients, targets))
        )
        self._notes(graph).calls.append(call)

    @property
    def may_replay_branches(self) -> bool:
        """Running a branch again takes time, which only a budget asks for."""
        options, graph = self.options, tf.compat.v1.get_default_graph()
        is_asked = options.budget is not None and options.strategy is Strategy.MEMORY
        is_planned = graph in self._notes_by_graph and requests.can_wait(())
        return is_asked and is_planned and self.routes_layers and not self.is_differentiating

    @contextlib.contextmanager
    def planning_branches(self) -> Iterator[None]:
        """Plans the branches of a gradient for their lowest peak, which the step then counts."""
        options, outcomes, thread = self.options, self.outcomes, threading.get_ident()
        was_differentiating = self.is_differentiating
        # The sizes in a branch are not yet known for sure, and chunks would rest on them.
        self.options = dataclasses.replace(options, budget=None, chunking=False)
        self.outcomes = []
        self._differentiating.discard(thread)
        # At a small batch the weights' gradients would set the peak, and nothing be recomputed.
        batch, self._inner_batch = self._inner_batch, costs.LONG_LENGTH
        try:
            yield
            self._root.branch_usages |= {o.notes.graph: o.plan.usage for o in self.outcomes}
        finally:
            self.options, self.outcomes, self._inner_batch = options, outcomes, batch
            self._differentiating.update([thread] * was_differentiating)

    def _notes(self, graph: tf.Graph) -> GraphNotes:
        if graph not in self._notes_by_graph:
            self._notes_by_graph[graph] = GraphNotes(graph, is_rewritten=self._root.is_rewritten)
        return self._notes_by_graph[graph]

    @_without_garbage_collection()
    def _finish(self, notes: GraphNotes, results: Sequence[tf.Tensor]) -> None:
        notes.is_compiled = internals.in_xla_context()
        notes.layer_scopes, notes.branch_usages = self._root.layer_scopes, self._root.branch_usages
        notes.loops_left_alone = self.loop_pass.left_alone
        notes.graphs_with_engine_loops = self.loop_pass.changed_graphs
        with own_work():
            if notes.is_planned:
                budget = self.keeper.resolve(self.options.budget, notes)
                self.options = dataclasses.replace(self.options, budget=budget)
            outcomes = pipeline.finish(notes, results, self.options, self.keeper.allowances)
        self.outcomes += outcomes
        if any(outcome.chunks for outcome in outcomes):
            retracing.note_step(notes.graph, has_chunks=True)
        if self.compiled_peak is None:
            self.budget_bytes = max((own.budget or 0 for own in self.outcomes), default=0) or None
        if notes.is_rewritten and (refusal := self.refusal()) is not None:
            self.keeper.forget()  # The user may free some memory and try again.
            raise refusal
        if notes.is_rewritten:
            self.keeper.restrain(self.options.budget, self.outcomes)

    def refusal(self) -> ValueError | None:
        """The error to raise if a plan misses the budget."""
        missed = [outcome for outcome in self.outcomes if outcome.is_refused]
        if not missed or self.options.budget is None:
            return None
        worst = max(missed, key=lambda outcome: outcome.plan.peak)
        shortfall = self.options.budget.shortfall(self.subject, format_size(worst.plan.peak))
        return ValueError(f"{shortfall} {self.advice(worst)}")

    def advice(self, outcome: Outcome) -> str:
        """What sets the peak of one of the `outcomes`, and what would lower it."""
        return advice_for(outcome, self.options, self.batch)

    @property
    def subject(self) -> str:
        subject = f'the step "{self.name}"'
        if self.options.strategy is not Strategy.MEMORY:
            subject += f" with checkpoints={self.options.checkpoints!r}"
        return subject

    def remarks(self, says_excess: bool = True) -> list[str]:
        """`says_excess` is False where the compiler has a better figure than the planner."""
        if self._root.never_runs:
            return []
        remarks = [remark for outcome in self.outcomes for remark in outcome.remarks]
        budget = self.options.budget
        peaks = [outcome.plan.peak for outcome in self.outcomes if outcome.is_forgiven]
        if says_excess and peaks and budget and budget.size:
            remarks.append(budget.exceeded(self.subject, max(peaks)))
        has_reason = any(o.plan.windows or o.chunks or o.budget is not None for o in self.outcomes)
        if not (self.takes_gradient or self._root.infers):
            remarks.append(
                f'The step "{self.name}" takes no gradient, and the tape around it keeps all its '
                "activations. Put checkpoint_gradients on the function that opens that tape."
            )
        elif not (has_reason or self.routed_layers or self.options.is_implied):
            remarks.append(
                f"No plan with checkpoints={self.options.checkpoints!r} lowers the peak of the "
                f'step "{self.name}" by enough, so its graph is left alone.'
            )
        return list(dict.fromkeys(remarks))

    def _check_marks(self) -> None:
        if (
            self.options.strategy is not Strategy.MARKED
            or not self.takes_gradient
            or self.options.is_implied
        ):
            return
        unknown = [name for name in self.options.names if name not in self._mark_names]
        if unknown or not self._mark_names:
            names = sorted(name for name in self._mark_names if name is not None)
            lacking = f"no mark named {unknown[0]!r}" if unknown else "no marks"
            remedy = f"Choose among {names}, or mark" if names else "Mark"
            raise ValueError(
                f'checkpoints={self.options.checkpoints!r}, but the step "{self.name}" has '
                f"{lacking}. {remedy} the tensors to keep with tf_memsave.mark(tensor, name)."
            )
