"""The peak of the host's memory in use, in a process that was started with no special setting.

Resident memory cannot give it: allocators hide part of a step in memory that they kept from the
last one, and add to it by fragmentation. TensorFlow's own counters are off on a CPU, or see only
the pool from which oneDNN builds serve large tensors. So a thread samples both the C allocator and
that pool.
"""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_memsave._measuring import host

_INTERVAL_SECONDS = 0.0002


class Reading(NamedTuple):
    allocated: int  # From the C allocator, the pool's whole regions included.
    pooled: int  # In use within those regions.


class AllocationSampler:
    """Samples for the length of a `with` block, after which `growth` holds the rise in bytes."""

    def __init__(self) -> None:
        self.growth = 0
        self._readings: list[Reading] = []
        self._has_pool = _has_pool()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample, name="tf_memsave.measure", daemon=True)

    def __enter__(self) -> "AllocationSampler":
        host.release_freed_memory()
        self._read()
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()
        self._read()
        self.growth = highest_growth(self._readings)

    def _sample(self) -> None:
        while not self._done.wait(_INTERVAL_SECONDS):
            self._read()

    def _read(self) -> None:
        pooled = tf.config.experimental.get_memory_info("CPU:0")["current"] if self._has_pool else 0
        self._readings.append(Reading(host.allocated_bytes(), pooled))


def highest_growth(readings: Sequence[Reading]) -> int:
    """The most bytes in use above the first reading."""
    rest = readings[0]
    rises = [Reading(r.allocated - rest.allocated, r.pooled - rest.pooled) for r in readings]
    # A full pool doubles, and keeps the new region. Its tensors are already counted as pooled.
    kept = rises[-1].allocated
    region = kept if 0 < max(rise.pooled for rise in rises) <= 2 * kept else 0
    return max(
        pooled + (allocated - region if allocated >= 0.9 * region else allocated)
        for allocated, pooled in rises
    )


def _has_pool() -> bool:
    try:
        tf.config.experimental.get_memory_info("CPU:0")
    except ValueError:
        return False
    return True
