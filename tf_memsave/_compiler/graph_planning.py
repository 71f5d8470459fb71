"""Decides at which input shapes a graph is planned, and plans it without and with chunks."""

import dataclasses
import itertools
from collections.abc import Sequence

import tensorflow as tf

from tf_memsave._analysis.capture import Capture, capture
from tf_memsave._analysis.notes import GraphNotes
from tf_memsave._analysis.tolerance import leaving_alone
from tf_memsave._compiler import probes
from tf_memsave._compiler.choice import Choice, Planned, chunked
from tf_memsave._compiler.every_batch import BatchBudget
from tf_memsave._compiler.options import StepOptions
from tf_memsave._compiler.outcome import Outcome, allocate, cannot_check, guessed_size
from tf_memsave._compiler.probes import InputShapes, Probes
from tf_memsave._schedule.budget import Budget


@dataclasses.dataclass(frozen=True)
class GraphPlanning:
    notes: GraphNotes
    results: Sequence[tf.Tensor]
    options: StepOptions

    def outcomes(self) -> tuple[list[Outcome], list[BatchBudget]]:
        """With a budget and unknown input shapes, each outcome comes with a `BatchBudget`."""
        first, options = self._capture(None), self.options
        shapes, budget = first.shapes, options.budget
        if budget is None or any(guessed_size(first, flow) for flow in first.dataflows):
            outcomes = self._plan(first, options)[1]
            if shapes.has_unknown_length and options.may_chunk:
                # A short batch is just one chunk.
                large = probes.large_shapes(first)
                found = self._best(self._capture(large), options, large)
                return found.outcomes if found.rewiring else outcomes, []
            return self._with_chunks((first, outcomes), options, None).outcomes, []
        if not shapes.inputs:
            return self._best(first, options, None).outcomes, []
        if (probed := probes.probe(first, self._capture)) is None:
            outcomes = self._best(first, dataclasses.replace(options, budget=None), None).outcomes
            why = "the lengths of its inputs vary and depend on each other"
            for outcome in outcomes:
                outcome.remarks.append(cannot_check(budget, why))
            return outcomes, []
        budgets = self._for_the_batches_to_come(first, probed, budget)
        return [own.outcome for own in budgets], budgets

    def _for_the_batches_to_come(
        self, first: Capture, large: Probes, budget: Budget
    ) -> list[BatchBudget]:
        """A plan for large inputs leaves weights whole, which may be too much for those seen."""
        choice, budgets = self._for_every_batch(large, budget)
        are_seen = all(id(tensor) in self.notes.assumed_shapes for tensor in first.shapes.inputs)
        if not are_seen or all(own.fits(large.usual) for own in budgets):
            return budgets
        choice.undo()
        if (usual := probes.probe(first, self._capture, as_seen=True)) is not None:
            other, other_budgets = self._for_every_batch(usual, budget)
            if _likely_peak(other_budgets) < _likely_peak(budgets):
                return other_budgets
            other.undo()
        self._capture(large.planned_shapes)  # It sets the loops' requests again.
        choice.apply()
        return budgets

    def _for_every_batch(self, probed: Probes, budget: Budget) -> tuple[Choice, list[BatchBudget]]:
        shapes, options = probed.planned_shapes, self.options
        # Last, so that the loops' requests are those of the planned shapes.
        captured = self._capture(shapes) if probed.captures[0].shapes.loops else probed.captures[0]
        choice = self._best(captured, dataclasses.replace(options, budget=None), shapes)
        budgets = [BatchBudget(outcome, probed, budget) for outcome in choice.outcomes]
        if choice.rewiring or all(own.fits(own.planned) for own in budgets):
            return choice, budgets
        choice = self._with_chunks((captured, [own.outcome for own in budgets]), options, shapes)
        if choice.rewiring:
            budgets = [BatchBudget(outcome, probed, budget) for outcome in choice.outcomes]
        return choice, budgets

    def _capture(self, shapes: InputShapes | None) -> Capture:
        return capture(self.notes, self.results, shapes)

    def _plan(
        self, captured: Capture, options: StepOptions, unchunked: Sequence[Outcome] = ()
    ) -> Planned:
        pairs = itertools.zip_longest(captured.dataflows, unchunked)
        return captured, [allocate(self.notes, captured, flow, options, u) for flow, u in pairs]

    def _best(self, captured: Capture, options: StepOptions, shapes: InputShapes | None) -> Choice:
        return self._with_chunks(self._plan(captured, options), options, shapes)

    def _with_chunks(
        self, planned: Planned, options: StepOptions, shapes: InputShapes | None
    ) -> Choice:
        def plan_again(unchunked: list[Outcome]) -> Planned:
            return self._plan(self._capture(shapes), options, unchunked)

        has_budget = self.options.budget is not None
        if options.may_chunk:
            with leaving_alone(f'the graph "{self.notes.graph.name}"'):
                return chunked(self.notes, self.results, planned, plan_again, has_budget)
        return Choice(planned[1])


def _likely_peak(budgets: Sequence[BatchBudget]) -> int:
    """The peak of the next batches, or their budget if they fit."""
    return max(
        max(own.plan_at(own.probes.likely).peak, own.in_bytes(own.probes.likely)) for own in budgets
    )
