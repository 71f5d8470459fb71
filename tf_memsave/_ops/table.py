"""The records of all families, and what follows from an op's record."""

from typing import Any

import tensorflow as tf

from tf_memsave._ops import (
    convolutions,
    diagonals,
    draws,
    elementwise,
    images,
    layout,
    products,
    reductions,
    slices,
    spectra,
    state,
)
from tf_memsave._ops.record import Record, ShapeOf, copies_of_all
from tf_memsave._schedule.devices import Device

FAMILIES: list[Any] = [
    convolutions,
    diagonals,
    draws,
    elementwise,
    images,
    layout,
    products,
    reductions,
    slices,
    spectra,
    state,
]
RECORDS: dict[str, Record] = {
    name: record
    for family in FAMILIES
    for names, record in family.RECORDS.items()
    for name in names.split()
}
_UNLISTED = Record(scratch=copies_of_all)


def record_of(op: tf.Operation) -> Record:
    return RECORDS.get(op.type, _UNLISTED)


def is_random(op: tf.Operation) -> bool:
    return "Random" in op.type or "TruncatedNormal" in op.type


def scratch_of(op: tf.Operation, shape_of: ShapeOf, device: Device) -> int:
    scratch = record_of(op).scratch
    return scratch(op, shape_of, device) if scratch else 0


def seconds_of(op: tf.Operation, traffic: int, shape_of: ShapeOf, device: Device) -> float:
    """`traffic` is the size of all that the op reads and writes."""
    record = record_of(op)
    passes = device.random_passes if is_random(op) else record.passes
    products = record.multiplications(op, shape_of) if record.multiplications else 0
    work = device.moving(passes * traffic) + device.multiplying(products)
    start = device.launch_seconds + min(device.fork_seconds, work)
    return start + device.slow_kernels.get(op.type, 1) * work
