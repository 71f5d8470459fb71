"""Words what sets the peak of a plan, and what would lower it."""

from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from tf_memsave._compiler.options import StepOptions
from tf_memsave._compiler.outcome import Outcome
from tf_memsave._loops.stand_ins import ForwardStandIn
from tf_memsave._ops.table import record_of
from tf_memsave._report import owners
from tf_memsave._report.holdings import Holding, Holdings, Role, shape_text
from tf_memsave._schedule import costs
from tf_memsave._schedule.budget import format_size
from tf_memsave._schedule.steps.dataflow import Kind
from tf_memsave._schedule.steps.planner import Strategy
from tf_memsave._tf import placement

# Beside the largest part of the peak, only those with this share of it are named.
_NAMED_SHARE, _NEARLY_ALL = 0.15, 0.95
# A plan with a lower peak is worth a word if it comes down to this share.
_MUCH_LOWER = 0.8


def advice_for(
    outcome: Outcome,
    options: StepOptions,
    batch: int | None,
    smallest_budget: Callable[[], int] | None = None,
) -> str:
    """A few sentences, for a report, a refusal or a warning.

    A smaller batch is advised only if `batch`, that of one replica, is known to be above 1.
    `smallest_budget` traces the step again, which alone can tell what chunks would allow.
    """
    return _Adviser(outcome, options, batch).text(smallest_budget)


class _Adviser:
    def __init__(self, outcome: Outcome, options: StepOptions, batch: int | None) -> None:
        self._outcome, self._options, self._batch = outcome, options, batch
        self._holdings = Holdings(outcome)
        self._nodes = outcome.as_traced.dataflow.nodes

    def text(self, smallest_budget: Callable[[], int] | None) -> str:
        if not (parts := self._parts()):
            return "The step holds nothing beyond its inputs and weights."
        first, *others = parts
        peak = format_size(self._outcome.plan.peak)
        if self._outcome.notes.is_compiled:
            peak += " that the step has before XLA compiles it"
        opening = f"Of the peak of {peak}, {format_size(_total(first))}"
        if _total(first) >= _NEARLY_ALL * self._outcome.plan.peak:
            opening = f"Nearly all of the peak of {peak}"
        sentences = [f"{opening} is {self._described(first)}."]
        sentences += [f"Another {format_size(_total(p))} is {self._described(p)}." for p in others]
        remedies = [*self._better_options(parts, smallest_budget)]
        remedies += [remedy for part in parts for remedy in self._remedies(part)]
        remedies += self._less_work(parts)
        if remedies:
            *most, last = dict.fromkeys(remedies)
            sentences.append(f"To lower it, {'; '.join([*most, 'or ' * bool(most) + last])}.")
        return " ".join(sentences)

    def _parts(self) -> list[list[Holding]]:
        """The holdings of each role that matters. The largest comes first, at both levels."""
        plan = self._outcome.plan
        by_role: dict[Role, list[Holding]] = {}
        for holding in sorted(self._holdings.at_peak(plan.usage), key=lambda h: -h.size):
            by_role.setdefault(holding.role, []).append(holding)
        parts = sorted(by_role.values(), key=_total, reverse=True)
        return parts[:1] + [part for part in parts[1:] if _total(part) >= _NAMED_SHARE * plan.peak]

    def _described(self, part: Sequence[Holding]) -> str:
        largest = part[0]
        match largest.role:
            case Role.ACTIVATION:
                what = "activations" + " and their gradients" * (not self._outcome.notes.infers)
                why = self._outcome.why_no_chunks
                why = self._why_whole(largest) or (
                    f". Chunks are not used, because {why}" if why else ""
                )
                return f"{what}{_example(part)}{why}"
            case Role.WEIGHT:
                text = f"gradients and updates of weights, at any batch size{_example(part)}"
                cause = self._why_all_gradients(part)
                return f"{text}. They are all alive at once, because {cause[0]}" if cause else text
            case Role.METRIC:
                return f"the temporaries of {self._metric(largest)}"
            case Role.NOISE:
                return f"made of stateful random draws, which cannot be repeated{_example(part)}"
            case Role.LOOP:
                names = list(dict.fromkeys(h.request.name for h in part if h.request))
                more = f" and {len(names) - 1} more" * (len(names) > 1)
                return f"the checkpoints and working memory of {names[0]}{more}"
            case Role.CHUNKS:
                return f"the checkpoints and working memory of the chunks of {_place(largest)}"
            case Role.PLAIN_LOOP:
                return f'held by the loop "{largest.op.name}", which is not checkpointed'
            case Role.CALL:
                return f'left by "{largest.op.name}", a call or branch that no plan can look into'

    def _metric(self, holding: Holding) -> str:
        return f'the metric "{self._holdings.owners.metric(holding.op)}"'

    def _why_all_gradients(self, part: Sequence[Holding]) -> tuple[str, str] | None:
        """What keeps each gradient from being applied as soon as it is whole, and the remedy."""
        updates = self._holdings.updates
        # Replicas sum all their gradients first, whatever the optimizer does.
        if len(part) < 2 or self._outcome.notes.replica_devices():
            return None
        if updates.branches:
            return (
                "the optimizer applies them in a branch",
                "train without gradient accumulation and loss scaling",
            )
        if updates.are_scaled_together:
            return (
                "global clipping needs them all before the first update",
                "clip each gradient by itself, with clipnorm in place of global_clipnorm",
            )
        return None

    def _why_whole(self, holding: Holding) -> str:
        if holding.tensor is None or not self._options.may_chunk:
            return ""
        if (mixer := self._batch_mixer()) is not None:
            layer = self._holdings.owners.name(mixer)
            return f'. Chunks of the batch save little, because "{layer}" averages over it'
        for node in self._nodes:
            is_beside = any(v.tensor is holding.tensor for v in (*node.inputs, *node.outputs))
            computes = node.recomputable and node.kind in (Kind.OTHER, Kind.PRODUCT)
            if is_beside and computes and record_of(node.op).axes is None:
                return f", and cannot be split because {node.op.type} does not run in chunks"
        return ""

    def _batch_mixer(self) -> tf.Operation | None:
        """An op with which a layer takes statistics over a batch of several rows."""
        for op in (node.op for node in self._nodes if node.gradient_call is None):
            if op.type.startswith("FusedBatchNorm"):
                averages = op.get_attr("is_training")
            else:
                axes = tf.get_static_value(op.inputs[1]) if op.type == "Mean" else None
                averages = axes is not None and 0 in axes.flat and bool(op.outputs[0].shape.rank)
            if averages and op.inputs[0].shape[:1] != [1] and self._holdings.owners.layers(op):
                return op
        return None

    def _better_options(
        self, parts: Sequence[Sequence[Holding]], smallest_budget: Callable[[], int] | None
    ) -> Iterator[str]:
        outcome, options = self._outcome, self._options
        # Under XLA, only the compiler could say what the smallest budget is.
        if not outcome.is_over_budget and not outcome.notes.is_compiled:
            smallest = outcome.allocator.smallest.plan.peak
            if smallest_budget and any(self._may_be_chunked(part[0]) for part in parts):
                smallest = smallest_budget()
            if smallest < _MUCH_LOWER * outcome.plan.peak:
                yield f'give a budget as low as "{format_size(smallest)}", which takes more time'
        roles = {part[0].role for part in parts}
        if options.strategy is not Strategy.MEMORY:
            if roles & {Role.ACTIVATION, Role.METRIC, Role.PLAIN_LOOP}:
                yield 'pass checkpoints="memory"'
        elif not options.chunking and roles & {Role.ACTIVATION, Role.METRIC}:
            yield "leave out chunking=False"

    def _may_be_chunked(self, holding: Holding) -> bool:
        is_open = self._options.may_chunk and not self._outcome.chunks
        is_large = holding.tensor is not None and holding.size >= costs.SMALLEST_TENSOR_TO_CHUNK
        is_activation = holding.role is Role.ACTIVATION
        return is_open and is_large and is_activation and not self._why_whole(holding)

    def _remedies(self, part: Sequence[Holding]) -> Iterator[str]:
        largest = part[0]
        match largest.role:
            case Role.ACTIVATION if self._options.may_chunk and self._batch_mixer() is not None:
                yield "normalise with GroupNormalization or LayerNormalization"
            case Role.WEIGHT:
                if (why := self._why_all_gradients(part)) is not None:
                    yield why[1]
                yield "train fewer weights, by freezing layers or with LoRA"
            case Role.METRIC:
                yield f"leave {self._metric(largest)} out of training"
            case Role.NOISE:
                yield "draw with keras.random or tf.random.stateless_*"
            case Role.LOOP:
                yield from self._loop_remedies(part)
            case Role.PLAIN_LOOP if self._options.strategy is Strategy.MEMORY:
                yield "write the loop with tf_memsave.scan or while_loop"
            case Role.CALL:
                yield f'wrap "{largest.op.name}" in tf_memsave.recompute'

    def _loop_remedies(self, part: Sequence[Holding]) -> Iterator[str]:
        requests = {holding.request for holding in part}
        for sweep in self._outcome.notes.stand_ins:
            if not isinstance(sweep, ForwardStandIn) or sweep.request not in requests:
                continue
            if not sweep.options.leaves_the_plan_open:
                option = "segment_length" if sweep.options.budget is None else "memory_budget"
                yield f"take the {option} off {sweep.request.name}"
            can_swap = not sweep.loop.control.in_xla and placement.accelerator() is not None
            if can_swap and sweep.loop.control.swap is None:
                yield "pass swap_memory=True"

    def _less_work(self, parts: Sequence[Sequence[Holding]]) -> Iterator[str]:
        growing = [part[0] for part in parts if part[0].role is not Role.WEIGHT]
        budget = self._options.budget
        # A share shrinks with the work, so it would be refused again.
        if not growing or (self._outcome.is_over_budget and budget and budget.share):
            return
        if (self._batch or 1) > 1:
            yield "use a smaller batch"
        elif growing[0].role in (Role.LOOP, Role.CHUNKS):
            yield "make the layers narrower"
        else:
            yield "use shorter or smaller inputs"
        tensor = growing[0].tensor
        if growing[0].role is Role.ACTIVATION and tensor is not None and tensor.dtype == tf.float32:
            layers = self._holdings.owners.layers(growing[0].op)
            if layers and layers[-1].compute_dtype == "float32":
                yield "train in mixed precision"


def _total(part: Sequence[Holding]) -> int:
    return sum(holding.size for holding in part)


def _example(part: Sequence[Holding]) -> str:
    largest = part[0]
    facts = filter(None, [largest.label, shape_text(largest.shape), format_size(largest.size)])
    return (
        f". {'The largest' if part[1:] else 'It'} comes from {_place(largest)} ({', '.join(facts)})"
    )


def _place(holding: Holding) -> str:
    line = "" if holding.layer else owners.source(holding.op)
    return line or f'"{holding.layer or holding.op.name}"'
