"""Lowers the budget that the planner aims at, until the compiled step fits the user's."""

import dataclasses
import operator
import warnings
from collections.abc import Sequence

import tensorflow as tf

from tf_memsave._analysis.shapes import InputShapes, spelled
from tf_memsave._budget.batch_watch import BatchWatch
from tf_memsave._budget.xla.trial import NoAnswerError, StepCall, Trial
from tf_memsave._compiler.options import StepOptions
from tf_memsave._schedule import costs
from tf_memsave._schedule.budget import Budget, format_size
from tf_memsave._tf import internals
from tf_memsave._trace import tracing


@dataclasses.dataclass(frozen=True)
class Fit:
    """The first trial that fits, or failing that the one with the smallest plan.

    Attributes:
      given: The user's budget, with "auto" resolved.
      budget: That in bytes.
      peak: What XLA allocates for the trial.
    """

    trial: Trial
    given: Budget
    budget: int
    peak: int

    @property
    def holds(self) -> bool:
        return self.peak <= self.budget

    @property
    def is_accepted(self) -> bool:
        unshared = self.trial.workspace if self.given.share else 0
        return self.holds or self.given.forgives(self.peak - unshared)

    @property
    def work(self) -> str:
        return f"{self.trial.trace.subject} as XLA compiles it"

    @property
    def shortfall(self) -> str:
        return self.given.shortfall(self.work, format_size(self.peak))

    def refusal(self) -> ValueError | None:
        if self.is_accepted:
            return None
        return ValueError(f"{self.shortfall} {self.trial.trace.advice(self.trial.outcome)}")


class _BatchCheck:
    """Compiles a trial with unknown dimensions again for each batch beyond those that have fit."""

    def __init__(self, found: Fit, inputs: Sequence[tf.Tensor]) -> None:
        self._fit, self._inputs = found, inputs
        self._fitting: list[list[int]] = []
        self._has_warned = self._has_failed = False

    def __call__(self, shapes: InputShapes) -> bool:
        """False if XLA gives no answer."""
        if self._has_failed or not all(id(x) in shapes for x in self._inputs):
            return False
        if not all(x.shape.is_compatible_with(shapes[id(x)]) for x in self._inputs):
            return True  # The batch gets a trace of its own.
        sizes = [size for x in self._inputs for size in shapes[id(x)]]
        if self._has_warned or any(all(map(operator.le, sizes, own)) for own in self._fitting):
            return True
        try:
            peak = self._fit.trial.peak_at(shapes)
        except NoAnswerError:
            self._has_failed = True
            return False
        if peak <= self._fit.budget:
            self._fitting.append(sizes)
            return True
        self._has_warned = True
        said = self._fit.given.too_small_for(spelled(shapes), peak)
        warnings.warn(f"A step that XLA compiles has one plan for all shapes. {said}", stacklevel=1)
        return True


class BudgetFitter:
    """Starts the traces of one step."""

    def __init__(self, options: StepOptions, watch: BatchWatch) -> None:
        self._options, self._watch = options, watch
        self._last_aim: Budget | None = None

    def start_trace(self, call: StepCall) -> tracing.Trace:
        """A trace of the default graph, with the options under which `call` holds its budget."""
        options = self._options
        self._watch.ask_xla = None
        if options.budget is None or not internals.in_xla_context():
            return call.start_trace(options)
        inputs = tracing.symbolic_tensors((call.args, call.kwargs))
        is_static = all(tensor.shape.is_fully_defined() for tensor in inputs)
        try:
            # Unknown dimensions are taken to be those of earlier traces, so their aim may do.
            found = fit(call, options, None if is_static else self._last_aim)
        except NoAnswerError as why:
            trace = call.start_trace(options)
            trace.xla_remark = _unasked(trace, str(why))
            return trace
        if is_static and (refusal := found.refusal()) is not None:
            call.keeper.forget()
            raise refusal
        trace = call.start_trace(found.trial.trace.options)
        trace.compiled_peak, self._last_aim = found.peak, found.trial.trace.options.budget
        if not is_static:
            self._watch.ask_xla = _BatchCheck(found, inputs)
        trace.budget_bytes = found.budget
        if not found.is_accepted:  # A short last batch must not stop training.
            trace.xla_remark = f"{found.shortfall} Batches whose shapes vary may exceed the budget."
        elif not found.holds and found.given.size:
            trace.xla_remark = found.given.exceeded(found.work, found.peak)
        return trace


def remarks(trace: tracing.Trace) -> list[str]:
    """Those of a finished trace, and what there is to say of its budget under XLA."""
    if not any(own.notes.is_compiled and own.budget is not None for own in trace.outcomes):
        return trace.remarks()
    remark = trace.xla_remark
    if remark is None and trace.compiled_peak is None:
        remark = _unasked(trace, "only a function that it calls is compiled")
        remark += " Put checkpoint_gradients on that function instead."
    return [*trace.remarks(says_excess=trace.compiled_peak is None), *filter(None, [remark])]


def _unasked(trace: tracing.Trace, why: str) -> str:
    return (
        f"XLA cannot be asked what {trace.subject} will take, because {why}. So "
        f"{trace.options.budget} rests on an estimate, which XLA can exceed twofold."
    )


def fit(
    call: StepCall,
    options: StepOptions,
    first_aim: Budget | None = None,
    plain: Trial | None = None,
) -> Fit:
    """Compiles `call` at most once for each of `costs.XLA_MARGINS`, and three times more.

    The last resort is the planner's smallest plan. That does not depend on the budget, so what XLA
    takes for it is a budget that works.
    """
    check_that_xla_can_be_asked()
    given = options.budget
    assert given is not None
    budget = given.size
    if given.share is not None:
        plain = _planned(plain or call.plain_trial())
        # Loops that the user called for recompute in the plain step too.
        saved_by_loops = plain.outcome.allocator.plain_peak - plain.outcome.unchanged.peak
        budget = (
            given.in_bytes(plain.compile() - plain.workspace + saved_by_loops) + plain.workspace
        )
    aim = given if budget is None or first_aim is None else first_aim
    margins = iter(costs.XLA_MARGINS)
    while True:
        trial = _planned(call.trial(dataclasses.replace(options, budget=aim)))
        if trial.outcome.budget is None:
            raise NoAnswerError("its sizes are not all known when it is traced")
        if budget is None:  # The first trial has resolved "auto".
            given, budget = trial.trace.options.budget or given, trial.outcome.budget
        if is_smallest := trial.is_refused:
            aim = _aim(given, trial.outcome.plan.peak, trial)
            trial = call.trial(dataclasses.replace(options, budget=aim))
            if trial.is_refused:
                raise NoAnswerError("no plan of it reaches the lowest peak that was predicted")
        found = Fit(trial, given, budget, trial.compile())
        if found.holds or is_smallest or trial.outcome.is_forgiven:
            return found
        planned = min(trial.outcome.plan.peak, trial.outcome.budget or budget)
        excess = (found.peak - trial.workspace) / max(budget - trial.workspace, 1)
        lower = planned / max(excess, 1) * next(margins, 0)
        if (lower_aim := _aim(given, int(lower), trial)) == aim:  # Even one byte was accepted.
            return found
        aim = lower_aim


def check_that_xla_can_be_asked() -> None:
    if tf.distribute.get_strategy().num_replicas_in_sync > 1:
        # A trial on one replica would put its collective ops out of step with the others'.
        raise NoAnswerError("it runs on several replicas")
    if internals.is_any_tape_active():
        raise NoAnswerError("a tape around it holds on to its tensors")
    with tf.init_scope():
        if not tf.executing_eagerly():
            raise NoAnswerError("it is part of a TensorFlow 1 graph")


def _planned(trial: Trial) -> Trial:
    if not trial.trace.outcomes:
        raise NoAnswerError("it has no plan")
    return trial


def _aim(given: Budget, size: int, trial: Trial) -> Budget:
    """A budget of `size` bytes for the planner. A share stays one, so that it follows the batch."""
    if given.share is None:
        return Budget(given.given, size=max(size, 1), is_refusable=given.is_refusable)
    return Budget(given.given, share=max(size, 1) / trial.outcome.as_traced.allocator.plain_peak)
