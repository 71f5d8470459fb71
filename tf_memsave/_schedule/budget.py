"""Reads a `memory_budget` argument, and words the refusal of one that is too small."""

import dataclasses
import math
import numbers
import re
from typing import NamedTuple, TypeAlias

from tf_memsave._schedule import costs

BudgetLike: TypeAlias = int | str
AUTO = "auto"

_BINARY_UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_UNITS = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12} | {
    name.lower(): size for name, size in _BINARY_UNITS.items()
}
# More than any machine has, and small enough for an int64 or a float.
_LARGEST_SIZE = 2**60
_AMOUNT_AND_UNIT = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(%|[a-z]+)\s*")


class FreeMemory(NamedTuple):
    """What "auto" found. `place` reads as in "on GPU:0"."""

    bytes: int
    place: str


class Subject(NamedTuple):
    """The loop that a budget is for: its name and shapes in words, and its batch if it has one."""

    text: str
    batch: int | None = None

    @property
    def remedy(self) -> str:
        smaller = "lower the batch size" if (self.batch or 1) > 1 else "make the state smaller"
        return f"Raise it, or {smaller}."


@dataclasses.dataclass(frozen=True)
class Budget:
    """A number of bytes, or a share of what the work needs without checkpointing.

    "auto" has neither until its step is traced. Then it has a `size`, and `free`.
    """

    given: BudgetLike
    size: int | None = None
    share: float | None = None
    is_refusable: bool = True  # If not, work that needs more takes the least that it can.
    free: FreeMemory | None = None

    def __str__(self) -> str:
        value = f'"{self.given}"' if isinstance(self.given, str) else self.given
        if self.free is not None and self.size is not None:
            sizes = format_size(self.size), format_size(self.free.bytes)
            value = f"{value} ({sizes[0]} of the {sizes[1]} free {self.free.place})"
        return f"memory_budget={value}"

    def in_bytes(self, without_checkpointing: int) -> int:
        if self.size is not None:
            return self.size
        assert self.share is not None
        return math.ceil(self.share * without_checkpointing)

    def forgives(self, peak: int) -> bool:
        """Whether a step runs although its smallest plan, of this `peak`, exceeds the budget.

        A share shrinks with the work, and must not stop training at one small batch. The margin of
        "auto" is an estimate, so a step that misses only that may well fit.
        """
        if not self.is_refusable:
            return True
        if self.free is not None:
            return peak <= self.free.bytes
        return self.share is not None and peak <= costs.NEGLIGIBLE_BYTES

    def exceeded(self, work: str, peak: int) -> str:
        """What to say where a budget in bytes `forgives` a peak."""
        text = f"{self} is too small for {work}, whose smallest plan needs {format_size(peak)}. "
        if self.free is None:
            return f"{text}It runs on that plan. A smaller batch may hold the budget."
        return (
            f"{text}That much is free, so it runs on that plan, but with little margin it may run "
            "out of memory."
        )

    def too_small_for(self, inputs: str, peak: int) -> str:
        """What to say of the first batch that does not fit, in a step whose shapes vary."""
        return (
            f"{self} is too small for a batch with inputs of {inputs}, which runs all the same. "
            f"The smallest budget for it is {format_size(peak)}. Raise the budget, or cut such "
            "batches. Later ones are not reported."
        )

    def refusal(self, subject: Subject, smallest: str) -> str:
        """What to say of a loop's budget that is below `smallest`."""
        # A share shrinks with the work, so less work would not help.
        remedy = subject.remedy if self.share is None else "Raise it."
        return f"{self.shortfall(subject.text, smallest)} {remedy}"

    def shortfall(self, work: str, smallest: str) -> str:
        return f"{self} is too small for {work}. The smallest budget that works is {smallest}."


def parse_budget(value: object, *, allows_auto: bool = False) -> Budget | None:
    """Returns the budget that `value` spells, or None for None."""
    if value is None:
        return None
    if isinstance(value, str) and value.strip().lower() == AUTO:
        if allows_auto:
            return Budget(AUTO)
        raise ValueError(
            f"memory_budget={value!r} is for a whole step, since a layer or a loop cannot know "
            "what the rest needs. Give it to tf_memsave.convert or checkpoint_gradients, and "
            "leave it out here: the step shares its budget among its loops."
        )
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0:
        return Budget(int(value), size=min(int(value), _LARGEST_SIZE))
    if isinstance(value, str) and (match := _AMOUNT_AND_UNIT.fullmatch(value.lower())):
        amount, unit = float(match[1]), match[2]
        if unit == "%" and 0 < amount <= 100:
            return Budget(value, share=amount / 100)
        if unit in _UNITS and amount * _UNITS[unit] >= 1:
            return Budget(value, size=math.ceil(min(amount * _UNITS[unit], _LARGEST_SIZE)))
    raise ValueError(
        f"memory_budget={value!r} is not a budget. Give a positive int of bytes, a size such as "
        '"512MiB" or "1.5 GB", or a share up to "100%" of the memory needed without checkpointing.'
        + ' "auto" takes what the device has free.'
        * allows_auto
    )


def format_size(size: int) -> str:
    """Spells `size` rounded up, so that the text works as a budget for that many bytes."""
    for name, unit in reversed(_BINARY_UNITS.items()):
        if size >= unit:
            return f"{math.ceil(size * 10 / unit) / 10:.1f}".removesuffix(".0") + name
    return f"{size}B"
