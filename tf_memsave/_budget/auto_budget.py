"""Turns `memory_budget="auto"` into bytes: what the device has free, less a margin."""

import collections
import math
import os
from collections.abc import Iterator
from typing import NamedTuple

import psutil
import tensorflow as tf

from tf_memsave._analysis.notes import GraphNotes
from tf_memsave._measuring import headroom, host
from tf_memsave._measuring.meters import GpuMeter
from tf_memsave._schedule import costs, devices
from tf_memsave._schedule.budget import AUTO, Budget, FreeMemory
from tf_memsave._tf import internals, placement

_HOST = "CPU"


class _GrowingPool(NamedTuple):
    """A GPU's memory under `set_memory_growth`: regions that double in size, and never merge."""

    limit: int
    peak: int  # One small tensor keeps a region that was claimed for it.

    def largest_block(self, owed: int) -> float:
        """It is in what the pool has yet to claim, or at the end of its last region."""
        used = self.peak + owed
        unclaimed = self.limit - costs.GROWING_POOL_OVERHEAD * used
        return max(unclaimed, (self.limit - (1 + costs.GROWING_POOL_WASTE) * used) / 2)


class _Room(NamedTuple):
    """Under one limit, `free` bytes must hold `growth` and `overhead` times the steps' peaks."""

    place: str
    free: int
    growth: float
    overhead: float
    pool: _GrowingPool | None = None

    def usable(self, free: int) -> float:
        """The most that the steps' peaks may come to while `free` bytes are free."""
        whole = free if self.pool is None else self.pool.largest_block(self.free - free)
        return (whole - self.growth) / self.overhead


class AutoBudget:
    """The budget of one decorated step, over all its traces.

    Free memory is read at the first trace only. After a step has run, the CPU's allocators keep
    memory that the next step can use, but that no longer looks free.
    """

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Has the next trace read the free memory anew."""
        self._rooms: dict[str, list[_Room]] = {}
        self._new_variables: dict[object, tuple[str, int]] = {}

    def resolve(self, notes: GraphNotes) -> Budget:
        """The budget for each replica of the graph, which has been traced to its end."""
        new_variables = self._new_variables | _variables_without_memory(notes.graph)
        rooms, budgets = dict(self._rooms), []
        for memory, replicas in collections.Counter(map(_memory_of, _devices(notes))).items():
            if memory not in rooms:
                rooms[memory] = list(_rooms_in(memory, notes.graph))
            owed = sum(size for home, size in new_variables.values() if home == memory)
            owed += _input_bytes(notes.graph)
            budgets += [_budget(room, owed, replicas) for room in rooms[memory]]
        if notes.is_rewritten:  # To inspect a step must not settle its budget.
            self._rooms, self._new_variables = rooms, new_variables
        return min(budgets, key=lambda budget: budget.size or 0)


def _budget(room: _Room, owed: int, replicas: int) -> Budget:
    free = max(room.free - owed, 0)
    usable = max(room.usable(free), costs.AUTO_LEAST_SHARE * free)
    found = FreeMemory(free // replicas, room.place + " for each replica" * (replicas > 1))
    return Budget(AUTO, max(int(usable / replicas), 1), free=found)


def _devices(notes: GraphNotes) -> list[str]:
    """The device of each replica in this process."""
    strategy = tf.distribute.get_strategy()
    if strategy.num_replicas_in_sync > 1:
        return list(strategy.extended.worker_devices)
    placed = (op.device for call in notes.calls for op in call.ops[-1:] if op.device)
    return notes.replica_devices() or [next(placed, "") or placement.accelerator() or "/CPU:0"]


def _memory_of(device: str) -> str:
    """All CPU devices share the host's memory. So does a GPU that has no limit, as Apple's."""
    spec = tf.DeviceSpec.from_string(device)
    if spec.device_type is None:
        return _memory_of(placement.accelerator() or "/CPU:0")
    name = f"{spec.device_type}:{spec.device_index or 0}"
    return name if spec.device_type != "CPU" and internals.allocator_limit(name) else _HOST


def _rooms_in(memory: str, graph: tf.Graph) -> Iterator[_Room]:
    if memory != _HOST:
        limit, meter, gpu = internals.allocator_limit(memory), GpuMeter(memory), devices.GPU
        # XLA takes all its temporaries as one block.
        is_split = internals.is_compiled_by_xla(graph) and _has_memory_growth()
        pool = _GrowingPool(limit, meter.peak()) if is_split else None
        free = limit - meter.current()
        yield _Room(f"on {memory}", free, gpu.auto_runtime_bytes, gpu.auto_overhead, pool)
        return
    host.release_freed_memory()
    growth = devices.CPU.auto_runtime_bytes + costs.AUTO_BYTES_PER_OP * graph.num_operations()
    threads = psutil.cpu_count() or 1
    if internals.is_compiled_by_xla(graph):
        growth, threads = growth + costs.AUTO_XLA_BYTES, threads + costs.AUTO_XLA_THREADS
    physical = headroom.physical_bytes() // _workers_on_this_host()
    yield _Room("on the CPU", physical, growth, devices.CPU.auto_overhead)
    if (addresses := headroom.address_bytes()) is not None:
        growth += threads * costs.AUTO_ADDRESSES_PER_THREAD
        yield _Room("under the process's ulimit", addresses, growth, costs.AUTO_ADDRESS_OVERHEAD)


def _has_memory_growth() -> bool:
    """TensorFlow wants the same for all visible GPUs, and the environment overrides the call."""
    if (forced := os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH")) in ("true", "false"):
        return forced == "true"
    return any(map(tf.config.experimental.get_memory_growth, tf.config.get_visible_devices("GPU")))


def _workers_on_this_host() -> int:
    resolver = tf.distribute.get_strategy().cluster_resolver
    jobs = resolver.cluster_spec().as_dict() if resolver else {}
    if not jobs or resolver.task_type not in jobs:
        return 1
    own = jobs[resolver.task_type][resolver.task_id].rpartition(":")[0]
    tasks = [*jobs.get("chief", ()), *jobs.get("worker", ())]
    return max(sum(task.rpartition(":")[0] == own for task in tasks), 1)


def _variables_without_memory(graph: tf.Graph) -> dict[object, tuple[str, int]]:
    """The memory and size of those made in this trace. They get their values when it ends."""
    while isinstance(getattr(graph, "outer_graph", None), internals.FuncGraph):
        graph = graph.outer_graph
    # A distributed variable is listed beside its parts.
    used = [v for v in internals.variables_used(graph) if not hasattr(v, "values")]
    with tf.init_scope():  # One with a symbolic handle is an argument, or of TensorFlow 1.
        new = [v for v in used if not tf.is_symbolic_tensor(v.handle) and not v.is_initialized()]
    return {v.ref(): (_memory_of(v.device), _static_bytes(v)) for v in new}


def _input_bytes(graph: tf.Graph) -> int:
    """A batch may not be on the device yet, or the next may be fetched while it is."""
    captured = set(map(id, graph.internal_captures))
    inputs = [x for x in graph.inputs if id(x) not in captured and x.dtype.is_numeric]
    return sum(map(_static_bytes, inputs))


def _static_bytes(value: tf.Tensor | tf.Variable) -> int:
    lengths = value.shape.as_list() if value.shape.rank is not None else []
    return math.prod(length or 1 for length in lengths) * value.dtype.size
