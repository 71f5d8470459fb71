"""The op that looks at each batch's shapes, and tells the step's loops what they may take."""

import bisect
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_memsave._budget.batch_watch import BatchWatch
from tf_memsave._compiler.every_batch import BatchBudget
from tf_memsave._compiler.probes import InputShapes, spelled
from tf_memsave._schedule import costs
from tf_memsave._schedule.allocation import Allowance, Request
from tf_memsave._schedule.budget import format_size
from tf_memsave._tf import export, internals, operations


def allowances(budgets: Sequence[BatchBudget], watch: BatchWatch) -> dict[Request, Allowance]:
    """Those of the requests that grow with the batch. `budgets` has one for each replica."""
    found: dict[Request, Allowance] = {}
    over: list[InputShapes] = []
    for budget in budgets:
        obstacle = _obstacle(budget)
        found |= _fixed(budget, obstacle, watch) if obstacle else _SettingsOp(budget, over).build()
    return found


def _obstacle(budget: BatchBudget) -> str | None:
    notes, inputs = budget.outcome.notes, budget.probes.captures[0].shapes.inputs
    if internals.is_compiled_by_xla(notes.graph):
        return "XLA compiles"
    if export.is_exporting():
        return "is exported"
    if not {own.op for own in notes.stand_ins}.isdisjoint(operations.ancestors(inputs)):
        return "reads a batch after its work has begun"
    return None


def _fixed(budget: BatchBudget, obstacle: str, watch: BatchWatch) -> dict[Request, Allowance]:
    """The allowances of the largest inputs that fit, which serve all smaller ones."""
    probes = budget.probes
    largest, any_fits = _largest_that_fits(budget)
    if budget.budget.share is None:
        reach = f"In a step that {obstacle}, {budget.budget} holds " + (
            f"for inputs up to about {spelled(probes.shapes_at(largest))}."
            if any_fits
            else "for no batch."
        )
        if any_fits and budget.outcome.notes.is_compiled:
            reach += " That is an estimate, which XLA can exceed twofold."
        check = functools.partial(_check_reach, budget, largest, reach, watch.ask_xla, [])
        is_watched = watch.accepts(probes.captures[0].shapes.inputs, check)
        # `predict` shows no batches, and its user did not ask for more than those seen to fit.
        if not is_watched and (budget.budget.is_refusable or not budget.fits(probes.usual)):
            budget.outcome.remarks.append(f"{reach} Batches cannot be checked as they come.")
    chosen = budget.plan_at(largest).allowances
    return {request: chosen[request] for request in budget.open_requests}


def _largest_that_fits(budget: BatchBudget) -> tuple[Sequence[float], bool]:
    """The scales of those inputs, or of the smallest, and whether any fit."""
    if budget.budget.share is not None:  # A share grows with the batch.
        return budget.probes.usual, True
    sizes, scales = np.geomspace(2**-12, 2**12, 385), budget.probes.scales
    points = [[size if own.factor > 1 else 1.0 for own in scales] for size in sizes]
    too_large = bisect.bisect(points, False, key=lambda point: not budget.fits(point))
    return points[max(too_large - 1, 0)], too_large > 0


def _check_reach(
    budget: BatchBudget,
    largest: Sequence[float],
    reach: str,
    ask_xla: Callable[[InputShapes], bool] | None,
    over: list[InputShapes],
    shapes: InputShapes,
) -> None:
    if ask_xla is not None and ask_xla(shapes):
        return
    scales = [scale.of(shapes) for scale in budget.probes.scales]
    if not over and any(np.greater(scales, largest)):
        over.append(shapes)
        needed = max(budget.plan_at(scales).peak, budget.in_bytes(scales))
        warnings.warn(
            f"{reach} A batch with inputs of {spelled(shapes)} is larger, and needs about "
            f"{format_size(needed)} or more. Later ones are not reported.",
            stacklevel=1,
        )


class _SettingsOp:
    def __init__(self, budget: BatchBudget, over: list[InputShapes]) -> None:
        """`over` gets the first batch that does not fit, on any replica."""
        self._budget, self._over = budget, over
        self._requests = budget.open_requests
        nodes = budget.outcome.as_traced.dataflow.nodes
        read = {id(tensor) for node in nodes for tensor in node.op.inputs}
        self._inputs = [x for x in budget.probes.captures[0].shapes.inputs if id(x) in read]
        self._device = nodes[-1].op.device
        self._settings = functools.lru_cache(costs.BATCH_SHAPES_KEPT)(self._settings_for)
        self._substitute = self._without_python  # Held here, for as long as the op can call us.

    def build(self) -> dict[Request, Allowance]:
        graph = self._budget.outcome.notes.graph
        with (
            graph.as_default(),
            graph.device(None),
            graph.device(self._device),
            internals.without_control_dependencies(graph),
            graph.name_scope("memsave_budget/"),
            internals.stop_recording(),
        ):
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
        chosen = self._budget.plan_at(_largest_that_fits(self._budget)[0]).allowances

        def memsave_budget(*shapes: tf.Tensor) -> tf.Tensor:
            return tf.constant([chosen[request].setting for request in self._requests], tf.int64)

        specs = [tf.TensorSpec([None], dtype) for dtype in node.attr["Tin"].list.type]
        return tf.function(memsave_budget, autograph=False).get_concrete_function(*specs)

    def _settings_for(self, *shapes: tuple[int, ...]) -> list[int | None]:
        budget, given = self._budget, dict(zip(map(id, self._inputs), shapes))
        scales = [scale.of(given) for scale in budget.probes.scales]
        peak, chosen = budget.plan_at(scales)
        if peak > budget.in_bytes(scales) and not self._over:
            self._over.append(given)
            warnings.warn(
                f"{budget.budget} is too small for a batch with inputs of {spelled(given)}, which "
                f"runs on the smallest plan. The smallest budget for it is {format_size(peak)}. "
                "Raise the budget, or cut such batches. Later ones are not reported.",
                stacklevel=1,
            )
        return [chosen[request].setting for request in self._requests]
