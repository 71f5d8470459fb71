"""The data of a report, apart from the ways to show it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from tf_memsave._report.facts import Chunks, TensorGroup, TradeOff


@dataclasses.dataclass(frozen=True, repr=False)
class Findings:
    """What checkpointing would do to a step. Peaks are above resting memory, for one replica.

    Attributes:
      name: The step's name.
      checkpoints: The option that the plan was made with.
      budget_bytes: The budget that it was made for, if any.
      budget_text: That budget as it was given, and for "auto" what it came to.
      batch_size: The first dimension of the first argument.
      peak_bytes_before: The predicted peak of the plain step.
      peak_bytes_after: The predicted peak with checkpointing.
      weights_bytes: The variables that the gradients depend on. They rest in memory.
      optimizer_bytes: The other variables that the step uses: the optimizer's, and any metrics'.
      largest_batch_before: The largest batch at which the plain step fits the budget; 0 if none
        does, and None without a budget or if no limit was found.
      largest_batch_after: The same with checkpointing.
      extra_compute: The estimated recomputation, that of loops and chunks included, as a share of
        the work of a step that recomputes nothing.
      advice: What holds the checkpointed step's peak, and what would lower it.
      kept: The tensors that the forward pass keeps for the backward pass, largest first.
      largest: The tensors alive at the plain step's peak, largest first.
      largest_after: The same at the checkpointed step's peak.
      loops: The loops that are checkpointed.
      cpu_kernel: Which kernel runs the built-in recurrent cells in float32 on a CPU.
      chunks: What runs in chunks, along which axis, and how many.
      unhandled: What could not be checkpointed or predicted.
      timeline_before: Bytes in use over the plain step.
      timeline_after: Bytes in use over the checkpointed step.
    """

    name: str
    checkpoints: str | list[str]
    budget_bytes: int | None
    budget_text: str | None
    batch_size: int | None
    peak_bytes_before: int
    peak_bytes_after: int
    weights_bytes: int
    optimizer_bytes: int
    largest_batch_before: int | None
    largest_batch_after: int | None
    extra_compute: float
    advice: str
    kept: list[TensorGroup]
    largest: list[TensorGroup]
    largest_after: list[TensorGroup]
    loops: list[str]
    cpu_kernel: str
    chunks: list[Chunks]
    unhandled: list[str]
    timeline_before: list[int]
    timeline_after: list[int]
    _find_trade_off: Callable[[], list[TradeOff]] = dataclasses.field(compare=False)

    @functools.cached_property
    def trade_off(self) -> list[TradeOff]:
        """The least extra compute for a range of peaks. It is planned when first asked for."""
        return self._find_trade_off()

    def to_dict(self) -> dict[str, Any]:
        names = [field.name for field in dataclasses.fields(self) if not field.name.startswith("_")]
        data = {name: getattr(self, name) for name in [*names, "trade_off"]}
        for name in ("kept", "largest", "largest_after", "chunks", "trade_off"):
            data[name] = [dataclasses.asdict(entry) for entry in data[name]]
        return data
