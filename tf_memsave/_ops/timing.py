"""The time that ops take, those inside calls, branches and loops included."""

from collections.abc import Iterable

import tensorflow as tf

from tf_memsave._ops import histories, table, traits
from tf_memsave._ops.histories import NOMINAL_LENGTH, Sizer
from tf_memsave._ops.record import Trait
from tf_memsave._schedule.devices import Device
from tf_memsave._tf import operations


def seconds_of(ops: Iterable[tf.Operation], shapes: Sizer, device: Device) -> float:
    return sum(_seconds(op, shapes, device) for op in ops if op not in histories.updates_in_rows)


def _seconds(op: tf.Operation, shapes: Sizer, device: Device) -> float:
    if graphs := operations.subgraphs(op):
        inner = [seconds_of(own.get_operations(), shapes.inside(op, own), device) for own in graphs]
        if op.type not in operations.LOOPS:
            return device.launch_seconds + max(inner)
        trips = histories.iterations_of(op, graphs[0], shapes)
        return device.launch_seconds + (NOMINAL_LENGTH if trips is None else trips) * sum(inner)
    if traits.has(op, Trait.RESIDENT | Trait.FORWARDS | Trait.SHAPE) or traits.is_view(
        op, shapes.of
    ):
        return 0
    return table.seconds_of(op, sum(map(shapes.size, (*op.inputs, *op.outputs))), shapes.of, device)
