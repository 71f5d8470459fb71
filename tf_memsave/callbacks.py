"""Keras callbacks that watch the memory of a training run."""

import collections
import sys
import time
import warnings
from typing import Any

import keras
import numpy as np

from tf_memsave._measuring import host, meters, trend
from tf_memsave._schedule.budget import format_size, parse_budget
from tf_memsave._tf import internals

__all__ = ["MemoryMonitor"]

_LOG_KEY = "peak_memory_mib"
_WARM_UP_STEPS = 8
_STEPS_PER_READING = 4
_RECENT_STEPS = 100
_TOO_MANY_TRACES = 8
# The series of a reading. The memory of each GPU follows them.
_RESIDENT, _ALLOCATED, _PYTHON_BLOCKS, _FIRST_GPU = range(4)
_BYTES_PER_PYTHON_BLOCK = 64
# The allocator's spare memory wanders in a healthy run too.
_SLACK_TOLERANCE = 16
_KEPT_TENSORS = (
    "tensors or arrays outlive their step, as in a list of outputs or states, or under a "
    "GradientTape that stays open from step to step."
)


class MemoryMonitor(keras.callbacks.Callback):
    """Logs peak memory, and warns when memory climbs steadily or the step keeps retracing.

    `peak_memory_mib` in the logs is the peak of the epoch so far: that of the fullest GPU, or
    without a GPU that of the process. List the monitor before callbacks that read the logs, such
    as `TensorBoard`. In a loop of your own, call `update` after each step.

    >>> model = keras.Sequential([keras.layers.Dense(1)])
    >>> model.compile("sgd", "mse")
    >>> monitor = ms.callbacks.MemoryMonitor()
    >>> history = model.fit(np.ones([4, 2]), np.ones([4, 1]), callbacks=[monitor], verbose=0)
    >>> sorted(history.history)
    ['loss', 'peak_memory_mib']

    Args:
        min_growth: How far memory must have climbed before a warning, in bytes or as a size.
    """

    def __init__(self, *, min_growth: int | str = "16MiB") -> None:
        super().__init__()
        self._min_growth = _parse_size(min_growth)
        self._meters: list[meters.Meter] = []

    def update(self) -> dict[str, float]:
        """Records that one training step has ended, and returns the logs for it.

        >>> monitor = ms.callbacks.MemoryMonitor()
        >>> monitor.update()["peak_memory_mib"] > 0
        True
        """
        if not self._meters:
            self.on_train_begin()
        self._steps += 1
        self._watch_tracing()
        if self._steps >= _WARM_UP_STEPS and self._steps % _STEPS_PER_READING == 0:
            self._watch_growth()
        return self._logs()

    def on_train_begin(self, logs: Any = None) -> None:
        self._meters = meters.training_meters()
        self._gpus = [meter for meter in self._meters if meter.device != "CPU"]
        self._steps = 0
        self._started = time.monotonic()
        self._trend = trend.Trend()
        self._recent_tracing: collections.deque[float] = collections.deque(maxlen=_RECENT_STEPS)
        self._tracing_so_far = internals.seconds_spent_tracing()
        self._reported: set[str] = set()
        self._reset_peak()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._reset_peak()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # What validation and other callbacks traced between two steps is not the step's doing.
        self._tracing_so_far = internals.seconds_spent_tracing()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        ours = self.update()
        if logs is not None:
            logs.update(ours)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs is not None and self._meters:
            logs.update(self._logs())

    def _reset_peak(self) -> None:
        self._peak = 0
        for meter in self._meters:
            meter.reset_peak()

    def _logs(self) -> dict[str, float]:
        self._peak = max(self._peak, *(meter.peak() for meter in self._meters))
        return {_LOG_KEY: self._peak / 2**20}

    def _watch_tracing(self) -> None:
        before, self._tracing_so_far = self._tracing_so_far, internals.seconds_spent_tracing()
        self._recent_tracing.append(self._tracing_so_far - before)
        traces = np.count_nonzero(self._recent_tracing)
        if traces >= _TOO_MANY_TRACES:
            self._warn_once(
                "tracing",
                f"The step keeps retracing: {traces} of the last {len(self._recent_tracing)} steps "
                f"built a new graph, at {sum(self._recent_tracing) / traces:.2g} s each. Likely "
                "cause: a tf.function gets new shapes or Python numbers, or is made anew in the "
                "loop. Make it once, pass it tensors, and give it an input_signature with None for "
                "the sizes that vary.",
            )

    def _watch_growth(self) -> None:
        reading = [host.resident_bytes(), host.allocated_bytes(), sys.getallocatedblocks()]
        for climb in self._trend.add(np.array(reading + [gpu.current() for gpu in self._gpus])):
            grown = np.where(climb.steady, climb.rates * climb.readings, 0)
            if grown[_RESIDENT] >= self._min_growth and (cause := self._host_cause(grown)):
                self._report_climb("the process", climb, _RESIDENT, cause)
            for series, gpu in enumerate(self._gpus, start=_FIRST_GPU):
                if grown[series] >= self._min_growth:
                    self._report_climb(gpu.device, climb, series, _KEPT_TENSORS)

    def _host_cause(self, grown: np.ndarray) -> str | None:
        if np.count_nonzero(self._recent_tracing) >= _TOO_MANY_TRACES:
            return "the step keeps retracing, and every graph stays in memory."
        if grown[_PYTHON_BLOCKS] * _BYTES_PER_PYTHON_BLOCK > grown[_RESIDENT] / 4:
            return (
                "Python objects pile up, as in a list of results or when layers are made in the "
                "loop. tracemalloc shows where they come from."
            )
        if grown[_ALLOCATED] > grown[_RESIDENT] / 2:
            return f"{_KEPT_TENSORS} A Dataset.cache() that is filling looks the same."
        if grown[_RESIDENT] >= _SLACK_TOLERANCE * self._min_growth:
            return (
                "a fragmenting heap (try MALLOC_ARENA_MAX=2), or memory-mapped data, since the "
                "memory in use does not climb with it."
            )
        return None

    def _report_climb(self, where: str, climb: trend.Climb, series: int, cause: str) -> None:
        # Keras calls back once for each execution, which may be several steps.
        steps_per_update = getattr(self.model, "steps_per_execution", 1)
        per_update = climb.rates[series] / _STEPS_PER_READING
        per_hour = per_update * self._steps * 3600 / (time.monotonic() - self._started)
        per_step = per_update / steps_per_update
        steps = climb.readings * _STEPS_PER_READING * steps_per_update
        self._warn_once(
            where,
            f"The memory of {where} has climbed by {format_size(round(per_step))} a step (about "
            f"{format_size(round(per_hour))} an hour) over the last {steps:,} steps. "
            f"Likely cause: {cause}",
        )

    def _warn_once(self, subject: str, message: str) -> None:
        if subject not in self._reported:
            self._reported.add(subject)
            warnings.warn(f"MemoryMonitor: {message}", stacklevel=2)


def _parse_size(value: Any) -> int:
    try:
        budget = parse_budget(value)
    except ValueError:
        budget = None
    if budget is None or budget.size is None:
        raise ValueError(
            f'min_growth={value!r} is not a size. Give a positive int of bytes, or say "64MiB".'
        )
    return budget.size
