"""The device that plans are made for. It is the one that runs them, unless a caller names another.

Where ops are placed is a separate matter, which `_tf/placement.py` answers.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

from tf_memsave._schedule import devices
from tf_memsave._schedule.devices import Device
from tf_memsave._tf import internals, placement

# From a serialized `HloModuleProto` to a serialized `HloProto` with its buffers assigned.
Compiler: TypeAlias = Callable[[bytes], bytes]

# Not for each thread: the replicas of a step are traced in threads of their own.
_named: list[tuple[Device, Compiler | None]] = []


@contextlib.contextmanager
def planning_for(device: Device, compiler: Compiler | None = None) -> Iterator[None]:
    """Traces meanwhile take the costs of `device`, and their budgets are tried with `compiler`."""
    _named.append((device, compiler))
    try:
        yield
    finally:
        _named.pop()


def device() -> Device:
    if _named:
        return _named[-1][0]
    if placement.accelerator():
        return devices.GPU
    if internals.in_xla_context():
        return devices.XLA_ON_A_CPU
    return devices.CPU if internals.uses_onednn() else devices.CPU_WITHOUT_ONEDNN


def compiler() -> Compiler | None:
    """None stands for the XLA of the device that runs the step."""
    return _named[-1][1] if _named else None
