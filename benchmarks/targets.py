"""The kinds of target that a row can have, and how each is judged."""

import dataclasses
import math
import statistics
from collections.abc import Callable

TIME_FIGURES = ("seconds", "first_call_seconds", "planning_seconds")
# Two steps whose times differ by less than this factor are equally fast.
NOISE = 1.1


@dataclasses.dataclass(frozen=True)
class Target:
    """Bounds on a row's `figure`, or on its ratio to another figure.

    `over` is the figure to divide by, and `of` the row that has it: "self", "baseline", or a key.
    `allowed` turns that figure into the one to divide by.
    """

    text: str
    figure: str
    over: str | None = None
    of: str = "self"
    low: float = -math.inf
    high: float = math.inf
    inverted: bool = False
    allowed: Callable[[float], float] = float

    @property
    def kind(self):
        return "time" if self.figure in TIME_FIGURES else "memory"

    def judge(self, own, others):
        """The verdict on `own`. It stays open if `others` lacks the row to compare with."""
        value = own[self.figure]
        if self.over:
            other = own if self.of == "self" else others.get(self.of)
            if other is None:
                return {"target": self.text, "value": None, "met": None}
            if self.figure == "seconds":
                value = time_ratio(own, other)
            else:
                value = ratio(value, self.allowed(other[self.over]))
            if self.inverted:
                value = ratio(1, value)
        return {"target": self.text, "value": value, "met": self.low <= value <= self.high}


def ratio(numerator, denominator):
    return numerator / max(denominator, 1e-6)  # A tiny step can read no memory at all.


def time_ratio(own, other):
    """The median ratio of two rows' times in the same turn."""
    return statistics.median(a / b for a, b in zip(own["turns"], other["turns"], strict=True))


def less_memory(times):
    return Target(f"{times}x less memory", "mib", "mib", "baseline", low=times, inverted=True)


def memory_within(times, of):
    return Target(f"at most {times}x the memory of {of}", "mib", "mib", of, high=times)


def time_within(times, of="baseline"):
    text = f"at most {times}x the time" + ("" if of == "baseline" else f" of {of}")
    return Target(text, "seconds", "seconds", of, high=times)


def no_faster_than(of):
    return Target(f"no faster than {of}", "seconds", "seconds", of, low=1)


def at_most(bound, figure, text):
    return Target(text, figure, high=bound)


def _within_15_percent(text, figure, of):
    return Target(f"{text} within 15%", figure, "mib", of, low=0.85, high=1.15)


FIRST_CALL = Target(
    "first call no slower", "first_call_seconds", "first_call_seconds", "baseline", high=1
)
BOUNDED_FIRST_CALL = dataclasses.replace(
    FIRST_CALL,
    text="first call within twice stock's plus 10 s",
    allowed=lambda seconds: 2 * seconds + 10,
)
RESTING = Target(
    "resting memory within 30 MiB of stock's",
    "resting_mib",
    "resting_mib",
    "baseline",
    high=1,
    allowed=lambda mib: mib + 30,
)
WITHIN_BUDGET = Target("within the budget plus 10%", "held_mib", "budget_mib", high=1.1)
# The 4 MiB are for fragments of the heap, which resident memory counts.
HELD = Target(
    "within the budget plus 5% and 4 MiB",
    "mib",
    "budget_mib",
    high=1,
    allowed=lambda mib: 1.05 * mib + 4,
)
PREDICTED = _within_15_percent("predicted peak", "predicted_mib", "self")
PREDICTED_STOCK = _within_15_percent("predicted stock peak", "predicted_stock_mib", "baseline")
MEASURED = _within_15_percent("`measure`", "mib", "baseline")
