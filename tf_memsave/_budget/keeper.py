"""What holds a step to its budget outside the plan, over all the step's traces."""

from collections.abc import Sequence

from tf_memsave._analysis.notes import GraphNotes
from tf_memsave._budget import batch_settings, heaps
from tf_memsave._budget.auto_budget import AutoBudget
from tf_memsave._budget.batch_watch import BatchWatch
from tf_memsave._compiler.every_batch import BatchBudget
from tf_memsave._compiler.outcome import Outcome
from tf_memsave._schedule.allocation import Allowance, Request
from tf_memsave._schedule.budget import AUTO, Budget


class BudgetKeeper:
    def __init__(self, watch: BatchWatch) -> None:
        self._watch, self._auto = watch, AutoBudget()

    def resolve(self, budget: Budget | None, notes: GraphNotes) -> Budget | None:
        return self._auto.resolve(notes) if budget == Budget(AUTO) else budget

    def forget(self) -> None:
        self._auto.forget()

    def allowances(self, budgets: Sequence[BatchBudget]) -> dict[Request, Allowance]:
        return batch_settings.allowances(budgets, self._watch)

    def restrain(self, budget: Budget | None, outcomes: Sequence[Outcome]) -> None:
        heaps.restrain(budget, outcomes)
