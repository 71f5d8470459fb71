"""`inspect`: shows what checkpointing would do to a step, without running it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_memsave._budget.batch_watch import BatchWatch
from tf_memsave._budget.keeper import BudgetKeeper
from tf_memsave._budget.xla import fitting, inspection
from tf_memsave._budget.xla.trial import NoAnswerError
from tf_memsave._compiler.options import StepOptions
from tf_memsave._compiler.outcome import Outcome
from tf_memsave._kernels.native import library
from tf_memsave._loops import requests
from tf_memsave._ops.histories import NOMINAL_LENGTH
from tf_memsave._report import facts
from tf_memsave._report.advice import advice_for
from tf_memsave._report.batch_search import largest_batch
from tf_memsave._report.holdings import Holdings
from tf_memsave._report.report import Report
from tf_memsave._schedule.budget import AUTO, BudgetLike, parse_budget
from tf_memsave._tf import internals
from tf_memsave._trace import hooks, tracing


class BudgetOutOfReach(ValueError):
    """`report` is that of the smallest plan."""

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args  # A report holds a graph, which cannot be pickled.


class _Default(str):
    """Tells an option that was left out from the same option given."""


_MEMORY = _Default("memory")


def inspect(
    step: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    checkpoints: str | Sequence[str] = _MEMORY,
    memory_budget: BudgetLike | None = None,
    chunking: bool = True,
    swap_memory: bool = False,
) -> Report:
    """Traces `step` and reports its memory with and without `checkpoint_gradients`.

    The step is not run and no variable changes, though a layer or an optimizer that is not yet
    built gets built. The report prints as tables and displays in a notebook. Its `advice` says
    what holds the remaining peak, and what would lower it.

    >>> model = keras.Sequential([keras.layers.Dense(64, "tanh") for _ in range(16)])
    >>> def gradients(x):
    ...     with tf.GradientTape() as tape:
    ...         loss = tf.reduce_sum(model(x))
    ...     return tape.gradient(loss, model.trainable_weights)
    >>> report = ms.inspect(gradients, args=(tf.TensorSpec([4096, 64]),))
    >>> report.peak_bytes_after < report.peak_bytes_before / 2
    True

    Args:
      step: A function, a `tf.function`, or a model's `train_step`, `test_step` or `predict_step`.
      args: Its positional arguments. A `tf.TensorSpec` may stand for any tensor.
      kwargs: Its keyword arguments, likewise.
      checkpoints: As for `checkpoint_gradients`. If no option is given and the step is
        already decorated, the decorator's options hold.
      memory_budget: As for `checkpoint_gradients`. With it, the step is traced at a few more
        batch sizes, to find the largest that fits.
      chunking: As for `checkpoint_gradients`.
      swap_memory: As for `checkpoint_gradients`. The report's peaks are those of the device.

    Raises:
      ValueError: Where `checkpoint_gradients` would. For a budget out of reach, the error's
        `report` is that of the smallest plan.
    """
    if not callable(step):
        raise TypeError(f"step={step!r} is not a function. Give the training step itself.")
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"args is a {type(args).__name__}, not a tuple. For one argument write args=(x,)."
        )
    given = StepOptions.parse(checkpoints, memory_budget, chunking, swap_memory)
    inherits = checkpoints is _MEMORY and memory_budget is None and chunking and not swap_memory
    options = None if inherits else given
    return _Inspection(step, (tuple(args), dict(kwargs or {})), options).report()


class _Inspection:
    def __init__(self, step: Callable[..., Any], arguments: Any, options: StepOptions | None):
        self._step = step
        self._name = getattr(step, "__name__", type(step).__name__)
        self._options, self._keeper = options, BudgetKeeper(BatchWatch())
        self._notes: list[str] = []
        self._arguments = tf.nest.map_structure(self._as_spec, arguments)
        shapes = [a.shape for a in tf.nest.flatten(self._arguments) if isinstance(a, tf.TensorSpec)]
        self._batch = next((shape[0] for shape in shapes if shape.rank), None)
        self._traces: dict[tuple[int | None, bool], tracing.Trace] = {}
        self._xla_factors = 1.0, 1.0  # XLA's peak over the planner's, before and after.

    def report(self) -> Report:
        # "auto" must come to the same at other batch sizes.
        self._options = options = self._trace(self._batch).options
        fit = self._ask_xla(options)
        trace, after = self._trace(self._batch), self._after(self._batch)
        budget = fit.budget if fit else after.budget
        largest_before, largest_after = self._largest_batches(budget)
        before = self._before(self._batch).unchanged
        plain, held = Holdings(self._before(self._batch)), Holdings(after)
        weights, optimizer = facts.variable_bytes(after.as_traced.dataflow)
        remarks = trace.remarks()
        reasons = trace.loop_pass.left_alone.values()
        left_alone = [why for why in reasons if not any(why in remark for remark in remarks)]
        report = Report(
            name=self._name,
            checkpoints=trace.options.checkpoints,
            budget_bytes=budget,
            budget_text=str(options.budget) if options.budget else None,
            batch_size=self._batch,
            peak_bytes_before=round(before.peak * self._xla_factors[0]),
            peak_bytes_after=round(after.plan.peak * self._xla_factors[1]),
            weights_bytes=weights,
            optimizer_bytes=optimizer,
            largest_batch_before=largest_before,
            largest_batch_after=largest_after,
            extra_compute=facts.extra_compute(after),
            advice=advice_for(after, trace.options, trace.batch, self._smallest_budget),
            kept=facts.grouped(held.kept(after.plan.usage), after.plan.peak),
            largest=facts.grouped(plain.at_peak(before.usage), before.peak),
            largest_after=facts.grouped(held.at_peak(after.plan.usage), after.plan.peak),
            loops=list(dict.fromkeys(r.name for r in after.as_traced.dataflow.requests)),
            cpu_kernel=library.describe(),
            chunks=facts.chunks_of(after, held),
            unhandled=list(dict.fromkeys([*remarks, *left_alone, *after.caveats, *self._notes])),
            timeline_before=facts.timeline(before.usage),
            timeline_after=facts.timeline(after.plan.usage),
            _find_trade_off=functools.partial(facts.trade_off, after),
        )
        if (refusal := (fit or trace).refusal()) is None:
            return report
        hint = f" The largest batch that fits is {largest_after:,}." if largest_after else ""
        raise BudgetOutOfReach(f"{refusal}{hint}", report)

    def _ask_xla(self, options: StepOptions) -> fitting.Fit | None:
        """Puts the traces that XLA has compiled in place of the others, if it runs the step."""
        if not inspection.asks_for_xla(self._step):
            if self._after(self._batch).notes.is_compiled:
                self._notes.append("XLA compiles a part of the step, so the peaks are rough.")
            return None
        try:
            found = inspection.compile_step(
                self._name, self._step, self._arguments, options, self._keeper
            )
        except NoAnswerError as why:
            self._notes.append(f"The peaks are rough. XLA cannot be asked, because {why}.")
            return None
        self._traces = {(self._batch, False): found.before, (self._batch, True): found.after}
        self._xla_factors = (
            (found.before.compiled_peak or 0) / max(self._before(self._batch).unchanged.peak, 1),
            (found.after.compiled_peak or 0) / max(self._after(self._batch).plan.peak, 1),
        )
        self._notes.append(
            "The two peaks are XLA's own figures. All others are estimates for the step before XLA "
            "fuses and orders its ops."
        )
        return found.fit

    def _as_spec(self, value: Any) -> Any:
        if isinstance(value, tf.Tensor | np.ndarray):
            return tf.TensorSpec(value.shape, tf.as_dtype(value.dtype))
        if not isinstance(value, tf.TensorSpec) or value.shape.is_fully_defined():
            return value
        if value.shape.rank is None:
            raise ValueError(f"The argument {value} has no rank. Give it a shape.")
        shape = [NOMINAL_LENGTH if length is None else length for length in value.shape]
        self._notes.append(f"An argument of shape {value.shape} was taken to be {tuple(shape)}.")
        return tf.TensorSpec(shape, value.dtype)

    def _largest_batches(self, budget: int | None) -> tuple[int | None, int | None]:
        if budget is None or not self._batch:
            return None, None
        plain_room, room = (int(budget / max(factor, 1e-3)) for factor in self._xla_factors)
        start, given = self._batch, self._options.budget if self._options else None

        def search(peak_at: Callable[[int], int], room: int) -> int | None:
            # The free memory must hold the inputs too, which no other budget covers.
            row = self._input_bytes() // start if given and given.given == AUTO else 0
            return largest_batch(lambda n: peak_at(n) + row * max(n - start, 0), start, room)

        try:
            return (
                search(lambda n: self._before(n).unchanged.peak, plain_room),
                search(lambda n: self._after(n).allocator.smallest.plan.peak, room),
            )
        except (ValueError, tf.errors.InvalidArgumentError):
            self._notes.append("The step cannot be traced at another batch size.")
            return None, None

    def _input_bytes(self) -> int:
        specs = [a for a in tf.nest.flatten(self._arguments) if isinstance(a, tf.TensorSpec)]
        return sum(spec.shape.num_elements() * spec.dtype.size for spec in specs)

    def _after(self, batch: int | None) -> Outcome:
        return _heaviest(self._trace(batch))

    def _before(self, batch: int | None) -> Outcome:
        has_routed_layers = bool(self._trace(self._batch).routed_layers)
        return _heaviest(self._trace(batch, routes_layers=not has_routed_layers))

    def _trace(self, batch: int | None, routes_layers: bool = True) -> tracing.Trace:
        key = batch, routes_layers
        if key not in self._traces:
            self._traces[key] = self._new_trace(self._options, batch, routes_layers)
        return self._traces[key]

    def _smallest_budget(self) -> int:
        options = dataclasses.replace(self._trace(self._batch).options, budget=parse_budget(1))
        return _heaviest(self._new_trace(options, self._batch, routes_layers=True)).plan.peak

    def _new_trace(
        self, options: StepOptions | None, batch: int | None, routes_layers: bool
    ) -> tracing.Trace:
        traces = []

        @internals.skip_autograph
        def observed(args: Any, kwargs: Any) -> Any:
            trace = tracing.Trace(self._name, options, self._keeper, rewrites=False)
            trace.routes_layers = routes_layers
            trace.note_inputs((args, kwargs))
            traces.append(trace)
            with hooks.installed(), requests.swapping(bool(options and options.swap_memory)):
                trace.run(lambda: internals.with_autograph(self._step)(*args, **kwargs))

        def at_batch(value: Any) -> Any:
            if isinstance(value, tf.TensorSpec) and value.shape[:1] == [self._batch]:
                return tf.TensorSpec([batch, *value.shape[1:]], value.dtype)
            return value

        tf.function(observed).get_concrete_function(
            *tf.nest.map_structure(at_batch, self._arguments)
        )
        return traces[-1]


def _heaviest(trace: tracing.Trace) -> Outcome:
    if not trace.outcomes:
        raise ValueError(
            f'The step "{trace.name}" returns nothing that it computes, and updates no variable.'
        )
    return max(trace.outcomes, key=lambda outcome: outcome.unchanged.peak)
