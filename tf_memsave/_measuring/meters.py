"""Current and peak memory of the device that trains, behind one interface."""

from typing import Protocol

import tensorflow as tf

from tf_memsave._measuring import host


class Meter(Protocol):
    device: str

    def current(self) -> int:
        """The bytes held now."""

    def reset_peak(self) -> None:
        """Forgets the peak so far."""

    def peak(self) -> int:
        """The most bytes held since `reset_peak`."""


class GpuMeter:
    """The counters of TensorFlow's allocator on one GPU."""

    def __init__(self, device: str) -> None:
        self.device = device

    def current(self) -> int:
        return tf.config.experimental.get_memory_info(self.device)["current"]

    def reset_peak(self) -> None:
        tf.config.experimental.reset_memory_stats(self.device)

    def peak(self) -> int:
        return tf.config.experimental.get_memory_info(self.device)["peak"]


class ResidentMeter:
    """The physical memory of the whole process: cheap enough to read at every step.

    Where the system keeps no record of the peak, `peak` is the larger of the readings at
    `reset_peak` and now.
    """

    device = "CPU"

    def __init__(self) -> None:
        self._system_records_peak = False
        self._at_reset = 0

    def current(self) -> int:
        return host.resident_bytes()

    def reset_peak(self) -> None:
        self._system_records_peak = host.reset_peak_resident()
        self._at_reset = self.current()

    def peak(self) -> int:
        latest = host.peak_resident_bytes() if self._system_records_peak else self.current()
        return max(latest, self._at_reset)


def gpu_meters() -> list[GpuMeter]:
    """One meter for each GPU. Initialises the TensorFlow runtime."""
    return [GpuMeter(device.name) for device in tf.config.list_logical_devices("GPU")]


def training_meters() -> list[Meter]:
    """The meters of the GPUs, or that of the process where there is none."""
    return [*gpu_meters()] or [ResidentMeter()]
