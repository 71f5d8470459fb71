"""Shares a step's budget among its loops: a multiple-choice knapsack with one limit per moment."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tf_memsave._schedule import costs


class Allowance(NamedTuple):
    """One way to run a loop. The bytes are beyond its inputs, its outputs and their gradients.

    Attributes:
      held_bytes: From the forward sweep to the end of the backward sweep.
      working_bytes: On top of that, while the sweep that takes the gradient runs.
      cost: The time spent on recomputing and on launching, in seconds.
      setting: What the loop is told, such as a budget of its own. None leaves it as it was called.
      is_bounded: False if the loop takes more the longer it runs, and nothing says how long.
      replays: How many times the loop runs its forward pass again, on average over its steps.
      levels: How many levels of checkpoints a region's chunks have.
    """

    held_bytes: int = 0
    working_bytes: int = 0
    cost: float = 0.0
    setting: int | None = None
    is_bounded: bool = True
    replays: float = 0.0
    levels: int = 1

    @property
    def bytes(self) -> int:
        return self.held_bytes + self.working_bytes


@dataclasses.dataclass(eq=False)
class Request:
    """What a loop asks of its step.

    Attributes:
      choices: The loop as it was called, then the other ways. Empty if its sizes are unknown.
      plain_bytes: What it would take if it recomputed nothing.
      pass_cost: The time of one forward pass.
    """

    name: str
    choices: tuple[Allowance, ...] = ()
    plain_bytes: int = 0
    pass_cost: float = 0.0

    @property
    def default(self) -> Allowance:
        return self.choices[0] if self.choices else Allowance()

    @property
    def for_a_budget(self) -> tuple[Allowance, ...]:
        return tuple(choice for choice in self.choices if choice.is_bounded)

    @property
    def smallest(self) -> Allowance:
        return min(self.for_a_budget, key=lambda choice: choice.bytes, default=Allowance())

    @property
    def cheapest(self) -> Allowance:
        return min(self.for_a_budget, key=lambda choice: choice.cost, default=Allowance())

    def drop_backward(self) -> None:
        """For a loop that only runs forward: it holds nothing, and repeats nothing."""
        least = self.cheapest.cost
        self.choices = tuple(
            choice._replace(held_bytes=0, cost=choice.cost - least, replays=0.0)
            for choice in self.choices
        )
        self.plain_bytes = self.default.working_bytes


class Moment(NamedTuple):
    """A point of the step: the bytes of all but its loops, and what the loops do meanwhile."""

    other_bytes: int
    holding: frozenset[Request]
    working: Request | None = None

    def bytes_of(self, request: Request, allowance: Allowance) -> int:
        held = allowance.held_bytes if request in self.holding else 0
        return held + (allowance.working_bytes if request is self.working else 0)


class _Partial(NamedTuple):
    """The choices for the first few requests, and the bytes that they leave at each moment."""

    cost: float
    room: np.ndarray
    chosen: tuple[Allowance, ...]


def allocate(
    requests: Sequence[Request], moments: Sequence[Moment], budget: int
) -> dict[Request, Allowance] | None:
    """The cheapest choices with which every moment fits `budget`, or None if there are none.

    It is exact until more than `costs.MOST_PARTIAL_ALLOCATIONS` partial answers are worth keeping.
    """
    options = [request.for_a_budget or (request.default,) for request in requests]
    taken = [
        np.array([[moment.bytes_of(request, choice) for moment in moments] for choice in choices])
        for request, choices in zip(requests, options)
    ]
    room = np.array([budget - moment.other_bytes for moment in moments])
    partials = [_Partial(0.0, room, ())] if (room >= 0).all() else []
    for index, choices in enumerate(options):
        # The requests still to come need at least `least`, and have no use for more than `most`.
        least = sum(table.min(axis=0) for table in taken[index + 1 :])
        most = sum(table.max(axis=0) for table in taken[index + 1 :])
        partials = _worth_keeping(
            [
                _Partial(cost + choice.cost, np.minimum(room - needs, most), (*chosen, choice))
                for cost, room, chosen in partials
                for choice, needs in zip(choices, taken[index])
                if (room - needs >= least).all()
            ]
        )
    return dict(zip(requests, partials[0].chosen)) if partials else None


def peak_of(moments: Sequence[Moment], chosen: Mapping[Request, Allowance]) -> int:
    levels = (m.other_bytes + sum(m.bytes_of(*pair) for pair in chosen.items()) for m in moments)
    return max(levels, default=0)


def _worth_keeping(partials: list[_Partial]) -> list[_Partial]:
    """Those that leave more room at some moment than every cheaper one, the cheapest first."""
    kept: list[_Partial] = []
    rooms = np.array([partial.room for partial in partials])
    for partial in sorted(partials, key=lambda partial: (partial.cost, -partial.room.sum())):
        if not (rooms[: len(kept)] >= partial.room).all(axis=1).any():
            rooms[len(kept)] = partial.room
            kept.append(partial)
    spread = np.linspace(0, len(kept) - 1, min(len(kept), costs.MOST_PARTIAL_ALLOCATIONS))
    return [kept[round(index)] for index in spread]
