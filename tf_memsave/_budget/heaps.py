"""Keeps glibc from holding on to freed tensors, where the process would outgrow a budget.

Without oneDNN's pool, a freed tensor stays in the heap of the thread that made it, where no other
can use it. Blocks above a threshold are mapped apart and given back at once, but the system must
then clear their pages for each use. So the threshold is set no lower than it has to be.
"""

from collections.abc import Sequence

import numpy as np
import psutil
import tensorflow as tf

from tf_memsave._compiler.outcome import Outcome
from tf_memsave._measuring import host
from tf_memsave._schedule import costs
from tf_memsave._schedule.budget import Budget
from tf_memsave._tf import internals, placement


def restrain(budget: Budget | None, outcomes: Sequence[Outcome]) -> None:
    # XLA takes one block for all its tensors.
    planned = [own for own in outcomes if own.budget is not None and not own.notes.is_compiled]
    if budget is None or not planned or internals.uses_onednn() or placement.has_gpu():
        return
    outcome = max(planned, key=lambda own: own.plan.peak)
    allowed = max(outcome.budget or 0, outcome.plan.peak) + costs.HEAP_SLACK_BYTES
    limit = budget.free.bytes if budget.free else allowed
    threads = max(tf.config.threading.get_inter_op_parallelism_threads(), psutil.cpu_count() or 1)
    room = (limit - outcome.plan.peak) / (threads + costs.FRAGMENTED_PEAKS)
    for threshold in costs.HEAP_THRESHOLDS:
        if _peak_below(threshold, outcome) <= room:
            break
    if threshold < costs.HEAP_THRESHOLDS[0]:
        host.unmap_freed_blocks(threshold)


def _peak_below(threshold: int, outcome: Outcome) -> int:
    """The most that the step's tensors under this size take together."""
    usage = outcome.plan.usage
    changes = np.zeros(len(usage.nodes) + 2, np.int64)
    for value, buffer in usage.buffers.items():
        if buffer.value is value and value.size < threshold:
            changes[buffer.first] += value.size
            changes[buffer.last + 1] -= value.size
    small = {own.request for own in outcome.chunks if own.largest_bytes < threshold}
    working = [node.scratch * (node.works_for in small) for node in usage.nodes]
    return int((changes.cumsum()[:-2] + working).max(initial=0))
