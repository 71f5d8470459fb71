"""The op that looks at each batch's shapes, and tells the step's loops what they may take."""

import bisect
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_memsave._analysis.shapes import InputShapes, spelled
from tf_memsave._analysis.tolerance import leaving_alone
from tf_memsave._budget.batch_watch import BatchWatch
from tf_memsave._compiler.every_batch import BatchBudget, BatchPlan
from tf_memsave._schedule import costs
from tf_memsave._schedule.allocation import Allowance, Request
from tf_memsave._tf import export, internals, operations, placement


def allowances(budgets: Sequence[BatchBudget], watch: BatchWatch) -> dict[Request, Allowance]:
    """Those of the requests that grow with the batch. `budgets` has one for each replica."""
    found: dict[Request, Allowance] = {}
    over: list[InputShapes] = []
    for budget in budgets:
        obstacle = _obstacle(budget)
        found |= _fixed(budget, obstacle, watch) if obstacle else _SettingsOp(budget, over).build()
    return found


def _obstacle(budget: BatchBudget) -> str | None:
    notes, inputs = budget.outcome.notes, budget.inputs
    if internals.is_compiled_by_xla(notes.graph):
        return "XLA compiles"
    if export.is_exporting():
        return "is exported"
    if not {own.op for own in notes.stand_ins}.isdisjoint(operations.ancestors(inputs)):
        return "reads a batch after its work has begun"
    return None


def _fixed(budget: BatchBudget, obstacle: str, watch: BatchWatch) -> dict[Request, Allowance]:
    """The allowances of the largest inputs that fit, which serve all smaller ones."""
    largest = _largest_that_fits(budget)
    plan = budget.plan_at(largest)
    if budget.budget.share is None:
        reach = f"In a step that {obstacle}, {budget.budget} holds " + (
            f"for inputs up to about {spelled(largest)}." if plan.fits else "for no batch."
        )
        if plan.fits and budget.outcome.notes.is_compiled:
            reach += " That is an estimate, which XLA can exceed twofold."
        check = functools.partial(_check_reach, budget, largest, reach, watch.ask_xla, [])
        is_watched = watch.accepts(budget.inputs, check)
        # `predict` shows no batches, and its user did not ask for more than those seen to fit.
        if not is_watched and (budget.budget.is_refusable or not budget.fits(1)):
            budget.outcome.remarks.append(f"{reach} Batches cannot be checked as they come.")
    return {request: plan.allowances[request] for request in budget.open_requests}


def _largest_that_fits(budget: BatchBudget) -> InputShapes:
    """Those inputs, or the smallest if none fit. A share grows with the batch."""
    if budget.budget.share is not None:
        return budget.supposed.usual
    factors = np.geomspace(2**-12, 2**12, 385) * budget.supposed.planned
    too_large = bisect.bisect(factors, False, key=lambda factor: not budget.fits(factor))
    return budget.supposed.at(factors[max(too_large - 1, 0)])


def _check_reach(
    budget: BatchBudget,
    largest: InputShapes,
    reach: str,
    ask_xla: Callable[[InputShapes], bool] | None,
    over: list[InputShapes],
    shapes: InputShapes,
) -> None:
    if ask_xla is not None and ask_xla(shapes):
        return
    own = {key: shapes[key] for key in largest}
    if not over and not _is_within(own, largest):
        over.append(own)
        need = max(budget.plan_at(own)[:2])
        warnings.warn(f"{reach} {budget.budget.too_small_for(spelled(own), need)}", stacklevel=1)


def _is_within(shapes: InputShapes, others: InputShapes, factor: float = 1) -> bool:
    return all(
        np.less_equal(own, np.multiply(others[key], factor)).all() for key, own in shapes.items()
    )


class _SettingsOp:
    def __init__(self, budget: BatchBudget, over: list[InputShapes]) -> None:
        """`over` gets the first batch that does not fit, on any replica."""
        self._budget, self._over = budget, over
        self._requests = budget.open_requests
        nodes = budget.outcome.as_traced.dataflow.nodes
        read = {id(tensor) for node in nodes for tensor in node.op.inputs}
        self._inputs = [x for x in budget.inputs if id(x) in read]
        self._last_op = nodes[-1].op
        self._settings = functools.lru_cache(costs.BATCH_SHAPES_KEPT)(self._settings_for)
        self._fitting: list[tuple[InputShapes, BatchPlan]] = []
        self._substitute = self._without_python  # Held here, for as long as the op can call us.

    def build(self) -> dict[Request, Allowance]:
        with placement.beside(self._last_op, "memsave_budget/"):
            shapes = [tf.shape(tensor) for tensor in self._inputs]
            with tf.device("CPU:0"):
                settings = tf.numpy_function(self._run, shapes, tf.int64)
                internals.run_independently(settings.op)
                export.register(settings.op.get_attr("token").decode(), self._substitute)
                each = tf.unstack(tf.ensure_shape(settings, [len(self._requests)]))
        return {request: Allowance(setting=own) for request, own in zip(self._requests, each)}

    def _run(self, *shapes: np.ndarray) -> np.ndarray:
        return np.array(self._settings(*(tuple(shape.tolist()) for shape in shapes)), np.int64)

    def _without_python(self, node: Any) -> Any:
        """For an export: every batch gets the settings of the largest one that fits."""
        chosen = self._budget.plan_at(_largest_that_fits(self._budget)).allowances

        def memsave_budget(*shapes: tf.Tensor) -> tf.Tensor:
            return tf.constant([chosen[request].setting for request in self._requests], tf.int64)

        specs = [tf.TensorSpec([None], dtype) for dtype in node.attr["Tin"].list.type]
        return tf.function(memsave_budget, autograph=False).get_concrete_function(*specs)

    def _settings_for(self, *shapes: tuple[int, ...]) -> list[int | None]:
        budget, given, plan = self._budget, dict(zip(map(id, self._inputs), shapes)), None
        with leaving_alone(f"a batch with inputs of {spelled(given)}"):
            plan = self._plan_for(given)
        if plan is None:
            plan = budget.plan_at(budget.supposed.at(budget.supposed.planned))
        elif not plan.fits and not self._over:
            self._over.append(given)
            warnings.warn(budget.budget.too_small_for(spelled(given), plan.peak), stacklevel=1)
        return [plan.allowances[request].setting for request in self._requests]

    def _plan_for(self, given: InputShapes) -> BatchPlan:
        """Planning takes some milliseconds, and padded batches may all differ a little."""
        for shapes, plan in self._fitting:
            is_similar = _is_within(given, shapes) and _is_within(
                shapes, given, costs.SIMILAR_LENGTH
            )
            if is_similar and plan.peak <= self._budget.in_bytes(given):
                return plan
        if (plan := self._budget.plan_at(given)).fits:
            self._fitting.append((given, plan))
        return plan
