"""Plans a captured graph under the user's options."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import tensorflow as tf

from tf_memsave._analysis.capture import Capture
from tf_memsave._analysis.notes import GraphNotes
from tf_memsave._compiler.options import StepOptions
from tf_memsave._ops.histories import NOMINAL_LENGTH
from tf_memsave._schedule import costs
from tf_memsave._schedule.allocation import Allowance, Request
from tf_memsave._schedule.budget import Budget, format_size
from tf_memsave._schedule.steps.allocator import Allocation, StepAllocator
from tf_memsave._schedule.steps.dataflow import Dataflow, Kind, Origin, Value, total_cost
from tf_memsave._schedule.steps.planner import StepPlan
from tf_memsave._tf import operations
from tf_memsave._tiling.regions import ChunkedRegion
from tf_memsave._tiling.tiling import Tiling


class Chunking(NamedTuple):
    """A region of a `tiling` that runs on `size` positions at a time."""

    tiling: Tiling
    region: ChunkedRegion
    size: int

    @property
    def op(self) -> tf.Operation:
        """That of its largest tensor."""
        return self.region.seed.op

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tiling.shapes.of(self.region.seed)

    @property
    def request(self) -> Request:
        return self.tiling.tiles[self.region].request

    @property
    def axis(self) -> int:
        return self.region.axis

    @property
    def largest_bytes(self) -> float:
        """Those of a chunk of that tensor."""
        return self.size * self.tiling.tiles[self.region].sizes.largest

    @property
    def repeated_cost(self) -> float:
        sizes = self.tiling.tiles[self.region].sizes
        return sizes.repeated_cost + sizes.margins_cost(self.size)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The plan for one replica of one graph.

    Attributes:
      budget: The user's budget in bytes, if it could be applied.
      remarks: What the user should be warned of, each a sentence or two.
      is_refusable: False if the sizes are only supposed, so that real batches may yet fit.
      given: The budget as the user gave it.
      unchunked: The outcome that the graph would have without its `tiling`.
      why_no_chunks: A clause that says why they were passed over, if they were tried.
    """

    notes: GraphNotes
    dataflow: Dataflow
    allocator: StepAllocator
    plan: StepPlan
    allowances: Mapping[Request, Allowance]
    budget: int | None
    remarks: list[str]
    unchunked: "Outcome | None" = None
    tiling: Tiling | None = None
    is_refusable: bool = True
    given: Budget | None = None
    why_no_chunks: str | None = None

    @property
    def chunks(self) -> list[Chunking]:
        if self.tiling is None:
            return []
        return [
            Chunking(self.tiling, region, self.allowances.get(own, own.default).setting or 1)
            for region, (*_, own) in self.tiling.tiles.items()
            if own in self.dataflow.requests
        ]

    @property
    def seconds(self) -> float:
        """The predicted time of the step."""
        return total_cost(self.as_traced.dataflow.nodes) + self.extra_cost

    @property
    def as_traced(self) -> "Outcome":
        return self.unchunked or self

    @property
    def unchanged(self) -> StepPlan:
        """The step as it was traced."""
        return self.as_traced.allocator.planner.unchanged

    @property
    def caveats(self) -> list[str]:
        """What the predicted figures leave out, or what makes them less sure."""
        caveats = [
            f"The peaks and the extra compute leave out {request.name}, whose size is not known."
            for request in self.as_traced.dataflow.requests
            if not request.pass_cost
        ]
        fetches = [node for node in self.plan.usage.nodes if node.origin is Origin.FROM_HOST]
        if swapped := sum(node.outputs[0].size for node in fetches):
            caveats.append(f"Of what is kept, {format_size(swapped)} waits in host memory.")
        if self.is_forgiven and self.given and self.given.share:
            caveats.append(
                "The smallest plan exceeds the budget, but a share is not refused where the step "
                f"needs under {format_size(costs.NEGLIGIBLE_BYTES)}."
            )
        return caveats

    @property
    def extra_cost(self) -> float:
        return Allocation(self.plan, self.allowances).extra_cost

    @property
    def is_over_budget(self) -> bool:
        return self.budget is not None and self.plan.peak > self.budget

    @property
    def is_forgiven(self) -> bool:
        return self.is_over_budget and bool(self.given and self.given.forgives(self.plan.peak))

    @property
    def is_refused(self) -> bool:
        return self.is_over_budget and self.is_refusable and not self.is_forgiven


def allocate(
    notes: GraphNotes,
    captured: Capture,
    dataflow: Dataflow,
    options: StepOptions,
    unchunked: Outcome | None = None,
    tiling: Tiling | None = None,
) -> Outcome:
    """Plans `dataflow`, or what `tiling` makes of it."""
    traced, dataflow = dataflow, tiling.applied_to(dataflow) if tiling else dataflow
    if options.budget and options.budget.share:
        for request in dataflow.requests:
            if not request.default.is_bounded:  # There is no share of a length that nothing tells.
                request.choices = ()
    allocator = StepAllocator(dataflow, options.strategy)
    remarks = []
    budget = None
    if options.budget and options.budget.size and (cause := guessed_size(captured, traced)):
        remarks.append(cannot_check(options.budget, f'the shape of "{cause}" depends on the data'))
    elif options.budget is not None:
        budget = options.budget.in_bytes(
            (unchunked.allocator if unchunked else allocator).plain_peak
        )
        remarks += uncounted(dataflow)
    plan, allowances = allocator.by_default() if budget is None else allocator.within(budget)
    remarks += _opaque_parts(notes, captured, traced, plan.peak)
    outcome = Outcome(
        notes,
        dataflow,
        allocator,
        plan,
        allowances,
        budget,
        remarks,
        unchunked,
        tiling,
        given=options.budget,
    )
    if outcome.is_refused and (cause := _cause(traced, captured.shapes.bounded)):
        remarks.append(
            f'{options.budget} may be exceeded: the shape of "{cause}" depends on the data, and at '
            f"its largest the step needs {format_size(plan.peak)}. It runs on the smallest plan."
        )
        return dataclasses.replace(outcome, is_refusable=False)
    return outcome


def cannot_check(budget: Budget, why: str) -> str:
    return (
        f"{budget} cannot be checked, because {why}. The step is planned for its lowest peak. "
        "Make that shape definite to have the budget held."
    )


def uncounted(dataflow: Dataflow) -> list[str]:
    """Remarks on what a budget leaves out."""
    remarks = []
    remarks += [
        f"The budget leaves out the checkpoints of {request.name}, whose shapes or length are "
        "not all known when the step is traced. Make them definite to have them counted."
        for request in dataflow.requests
        if not request.choices
    ]
    remarks += [
        f'The budget leaves out a loop in the branch "{node.op.name}", whose shapes or length are '
        "not all known when the step is traced. Make them definite to have them counted."
        for node in dataflow.nodes
        if not node.is_counted and node.gradient_call is None
    ]
    return remarks


def guessed_size(captured: Capture, dataflow: Dataflow) -> str | None:
    """The op, if any, behind which the data sets sizes that have no bound."""
    return _cause(dataflow, captured.shapes.from_data - captured.shapes.bounded)


def _cause(dataflow: Dataflow, tensors: set[int]) -> str | None:
    """The op of one of `tensors`, by `id`, that shapes something which the backward pass reads.

    Where there is no backward pass, the products stand for what is large.
    """
    causes: dict[Value, str] = {}
    infers = all(node.gradient_call is None for node in dataflow.nodes)
    for node in dataflow.nodes:
        given = [value for value in node.inputs if value in causes]
        if node.gradient_call is not None or (infers and node.kind is Kind.PRODUCT):
            if kept := [value for value in given if value.tensor.dtype.is_floating]:
                return causes[kept[0]]
            continue
        for value, tensor in zip(node.outputs, node.op.outputs):
            if (given or id(tensor) in tensors) and not tensor.shape.is_fully_defined():
                causes[value] = causes[given[0]] if given else node.op.name
    return None


def _opaque_parts(notes: GraphNotes, captured: Capture, dataflow: Dataflow, peak: int) -> list[str]:
    much = max(costs.MUCH_BYTES, costs.MUCH_SHARE * peak)
    loops = {loop.op: loop for loop in captured.plain_loops}
    read_backward = {
        value for node in dataflow.nodes if node.gradient_call is not None for value in node.inputs
    }
    remarks = []
    for node in dataflow.nodes:
        held = sum(value.size for value in node.outputs if value in read_backward)
        if node.gradient_call is not None or not held:
            continue
        loop = loops.get(node.op)
        if loop is not None:  # Only its lists grow with the iterations; a plain result does not.
            lists = (node.outputs[index] for index in loop.list_bytes)
            held = sum(value.size for value in lists if value in read_backward)
        if loop is not None and (held >= much or loop.iterations is None):
            amount = format_size(held)
            if loop.iterations is None:
                amount = f"{format_size(held // NOMINAL_LENGTH)} an iteration"
                if held * NOMINAL_LENGTH < much:
                    continue
            name = node.op.name
            why = notes.loops_left_alone.get(name, f'The loop "{name}" is left alone.')
            remarks.append(f"{why} It holds about {amount} for the backward pass.")
        elif node.op.type in operations.CALLS and held >= much:
            if operations.subgraphs(node.op)[0] in notes.graphs_with_engine_loops:
                continue  # What it holds are that loop's checkpoints.
            remarks.append(
                f'The call "{node.op.name}" holds about {format_size(held)} for the backward '
                "pass. It is compiled or loaded, so no plan can look into it. Wrap it in "
                "tf_memsave.recompute."
            )
    return remarks
