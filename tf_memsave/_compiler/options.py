"""Reads the `checkpoints` and `memory_budget` arguments of a step."""

import dataclasses

from tf_memsave._loops.options import check_flag
from tf_memsave._schedule.budget import Budget, parse_budget
from tf_memsave._schedule.steps.planner import Strategy


@dataclasses.dataclass(frozen=True)
class StepOptions:
    """The options of one step.

    Attributes:
      names: The marks to keep. With none, `Strategy.MARKED` keeps them all.
      is_implied: Whether the user chose them for another step, as `convert` has it for validation.
    """

    strategy: Strategy = Strategy.MEMORY
    names: tuple[str, ...] = ()
    budget: Budget | None = None
    chunking: bool = True
    swap_memory: bool = False
    is_implied: bool = False

    @classmethod
    def parse(
        cls,
        checkpoints: object,
        memory_budget: object,
        chunking: object = True,
        swap_memory: object = False,
    ) -> "StepOptions":
        budget = parse_budget(memory_budget, allows_auto=True)
        check_flag("chunking", chunking)
        check_flag("swap_memory", swap_memory)
        flags = bool(chunking), bool(swap_memory)
        if isinstance(checkpoints, str) and checkpoints in [s.value for s in Strategy]:
            return cls(Strategy(checkpoints), (), budget, *flags)
        is_list = isinstance(checkpoints, list | tuple | set | frozenset)
        if is_list and checkpoints and all(isinstance(name, str) for name in checkpoints):  # type: ignore[attr-defined]
            return cls(Strategy.MARKED, tuple(sorted(checkpoints)), budget, *flags)  # type: ignore[call-overload]
        raise ValueError(
            f'checkpoints={checkpoints!r} is not a choice of checkpoints. Give "memory", "speed", '
            '"marked", or a list of the names given to `mark`.'
        )

    @property
    def may_chunk(self) -> bool:
        return self.chunking and self.strategy is Strategy.MEMORY

    @property
    def checkpoints(self) -> str | list[str]:
        return list(self.names) or self.strategy.value
