"""The memory of an op that the shapes of its results do not show."""

from collections.abc import Mapping
from typing import NamedTuple

import tensorflow as tf

from tf_memsave._analysis.notes import GraphNotes
from tf_memsave._analysis.shapes import Shapes
from tf_memsave._ops import histories, table
from tf_memsave._schedule.devices import Device
from tf_memsave._schedule.steps.resizing import peak_with
from tf_memsave._tf import operations


class HiddenBytes(NamedTuple):
    """`outputs` has, by index, the size of each result that is a list or wraps a tensor."""

    scratch: int
    outputs: Mapping[int, int] = {}
    is_complete: bool = True
    loop: histories.PlainLoop | None = None


def hidden_bytes(
    op: tf.Operation, shapes: Shapes, notes: GraphNotes, device: Device
) -> HiddenBytes:
    if op.type == "TensorListFromTensor":
        return HiddenBytes(0, {0: shapes.size(op.inputs[0])})
    if op.type in operations.BRANCHES:
        return _of_a_branch(op, shapes, notes)
    if op.type not in operations.LOOPS:
        return HiddenBytes(table.scratch_of(op, shapes.of, device))
    if (rows := histories.updates_in_rows.get(op)) is not None:
        return HiddenBytes(rows.in_rows, dict.fromkeys(range(len(op.outputs)), 0))
    loop = histories.examine(op, shapes)
    return HiddenBytes(loop.scratch_bytes, loop.list_bytes, loop=loop)


def _of_a_branch(op: tf.Operation, shapes: Shapes, notes: GraphNotes) -> HiddenBytes:
    branch = histories.examine_branch(op, shapes)
    planned = [
        peak_with(notes.branch_usages[graph], shapes.inside(op, graph).size)
        for graph in operations.subgraphs(op)
        if graph in notes.branch_usages
    ]
    if planned:
        results = (branch.held_bytes.get(i, shapes.size(y)) for i, y in enumerate(op.outputs))
        scratch = max(max(planned) - sum(results), 0)
    else:
        # The gradient of a branch runs that branch's loops backward.
        sources = {x.op for x in op.inputs if x.dtype == tf.variant}
        forward = (own for own in sources if own.type in operations.BRANCHES)
        scratch = max(
            [
                branch.scratch_bytes,
                *(histories.examine_branch(own, shapes).scratch_bytes for own in forward),
            ]
        )
    return HiddenBytes(scratch, branch.held_bytes, branch.is_complete)
