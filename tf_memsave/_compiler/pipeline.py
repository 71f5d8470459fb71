"""What happens to a training step, from first to last.

    trace -> capture -> search -> emit -> report

While the step's Python runs, `_trace` puts its loops on the engine, and the user's tape adds the
backward ops. Every engine loop leaves stand-ins and a request (`_loops/requests.py`). `finish` does
the rest once a graph is whole, since Keras traces the metrics after the gradient.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from tf_memsave._analysis.capture import Analysis, live_ops
from tf_memsave._analysis.notes import GraphNotes
from tf_memsave._analysis.tolerance import leaving_alone
from tf_memsave._compiler.every_batch import BatchBudget
from tf_memsave._compiler.goals import Candidate
from tf_memsave._compiler.options import StepOptions
from tf_memsave._compiler.outcome import Outcome
from tf_memsave._compiler.search import search
from tf_memsave._loops.requests import StandIn
from tf_memsave._loops.stand_ins import BackwardStandIn, ForwardStandIn
from tf_memsave._rewrite import counts, fusions, scatters
from tf_memsave._rewrite.chunks.edits import Rewiring
from tf_memsave._rewrite.rewrite import rewrite, run_sweeps_in_turn
from tf_memsave._schedule.allocation import Allowance, Request
from tf_memsave._schedule.steps.planner import StepPlan
from tf_memsave._tf import internals, placement


def finish(
    notes: GraphNotes,
    results: Sequence[tf.Tensor],
    options: StepOptions,
    for_each_batch: Callable[[Sequence[BatchBudget]], dict[Request, Allowance]],
) -> list[Outcome]:
    """Makes the graph run within `options`. Returns each replica's outcome, for the report."""
    found, whole = Candidate([]), f'the graph "{notes.graph.name}"'
    if notes.is_planned:
        _prepare(notes, results, options)
        with leaving_alone(whole):
            found = search(Analysis(notes, results), options)
    allowances = {r: a for outcome in found.outcomes for r, a in outcome.allowances.items()}
    if notes.is_rewritten and not any(outcome.is_refused for outcome in found.outcomes):
        with leaving_alone(whole):  # Each edit leaves a graph that computes the same.
            plans = _emit(notes, results, found)
            if found.budgets:
                allowances |= for_each_batch(found.budgets)
                for plan in plans:
                    run_sweeps_in_turn(plan)
    for stand_in in notes.stand_ins:
        stand_in.build(allowances.get(stand_in.request))
    fusions.keep_strangers_apart(notes.new_ops())
    return found.outcomes


def _prepare(notes: GraphNotes, results: Sequence[tf.Tensor], options: StepOptions) -> None:
    _note_forward_only(notes)
    if notes.calls and (swap := placement.swap_for(options.swap_memory)):
        notes.host = swap.host
    if options.may_chunk:
        with leaving_alone(f'the graph "{notes.graph.name}"'):
            scatters.sum_by_row(live_ops(notes, results))
            counts.widen(notes, live_ops(notes, results))
    _note_unread(notes, results)


def _emit(notes: GraphNotes, results: Sequence[tf.Tensor], found: Candidate) -> list[StepPlan]:
    """Edits the graph. Returns the plans, with the ops that they now have."""
    plans, replaced = [outcome.plan for outcome in found.outcomes], {}
    if found.tiling is not None:
        with _forgetting_replaced_stand_ins(notes, results):
            rewiring = Rewiring(notes, found.tiling)
        _note_unread(notes, results)
        plans, replaced = [plan.with_ops(rewiring.ops) for plan in plans], rewiring.tensors
    for plan in plans:
        if plan.windows:
            rewrite(notes.graph, plan, notes.host, replaced)
    return plans


@contextlib.contextmanager
def _forgetting_replaced_stand_ins(
    notes: GraphNotes, results: Sequence[tf.Tensor]
) -> Iterator[None]:
    used = set(live_ops(notes, results)) if notes.stand_ins else set()
    # The step's caller may get at these through Python. TensorFlow prunes them if it does not.
    unused = [stand_in.op.outputs[0] for stand_in in notes.stand_ins if stand_in.op not in used]
    yield
    if notes.stand_ins and not internals.compiles_dead_ops(notes.graph):
        needed = set(live_ops(notes, [*results, *unused]))
        _build_if_read([stand_in for stand_in in notes.stand_ins if stand_in.op not in needed])
        notes.stand_ins[:] = [stand_in for stand_in in notes.stand_ins if stand_in.op in needed]


def _build_if_read(replaced: Sequence[StandIn]) -> None:
    """A tensor that left the step through Python, as an attribute say, may yet be used."""
    dead, pending = set(), [stand_in.op for stand_in in replaced]
    while pending:
        if (op := pending.pop()) not in dead:
            dead.add(op)
            pending += [reader for y in op.outputs for reader in y.consumers()]

    def build() -> None:
        for stand_in in replaced:
            stand_in.build()

    if replaced:
        internals.before_first_read(replaced[0].op.graph, dead, build)


def _note_forward_only(notes: GraphNotes) -> None:
    if internals.is_any_tape_active():
        return
    differentiated = {own.forward for own in notes.stand_ins if isinstance(own, BackwardStandIn)}
    for stand_in in notes.stand_ins:
        if isinstance(stand_in, ForwardStandIn) and stand_in not in differentiated:
            stand_in.expect_no_backward()


def _note_unread(notes: GraphNotes, results: Sequence[tf.Tensor]) -> None:
    may_skip = notes.stand_ins and not internals.compiles_dead_ops(notes.graph)
    ops = live_ops(notes, results) if may_skip else []
    read = {id(tensor) for tensors in (results, *(op.inputs for op in ops)) for tensor in tensors}
    for stand_in in notes.stand_ins:
        if not stand_in.is_built and stand_in.op in ops:
            stand_in.unread = frozenset(
                y.value_index for y in stand_in.op.outputs if id(y) not in read
            )
