"""A traced step as plain data: a list of nodes in an order in which they can run."""

import dataclasses
import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from tf_memsave._schedule.allocation import Request
from tf_memsave._schedule.devices import CPU, Device

Item = TypeVar("Item")


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """A tensor, or with no `tensor` a mere reason to wait, such as a control edge.

    `size` is what the step allocates for it, so it is zero for weights and inputs.
    `shown_bytes` is the size of the variable whose memory it shows, if it is the result of a read.
    `held_for` is the loop whose checkpoints it stands for, if any.
    If it `is_packed`, it has its `tensor` as bits, and the node that reads it unpacks them.
    """

    size: int = 0
    tensor: Any = None
    shown_bytes: int = 0
    held_for: Request | None = None
    is_packed: bool = False


class Kind(enum.Enum):
    OTHER = enum.auto()
    PRODUCT = enum.auto()  # A matrix product or a convolution.
    ELEMENTWISE = enum.auto()  # May write its result over an input that dies here.
    VIEW = enum.auto()  # Every output shares the memory of the first input.
    FORWARDING = enum.auto()  # Each output shares the memory of the matching input.
    SHAPE = enum.auto()  # Reads only the shape of its input.
    SUM = enum.auto()  # Adds any number of gradients of one shape.


class Origin(enum.Enum):
    TRACED = enum.auto()
    CLONE = enum.auto()
    PARTIAL_SUM = enum.auto()
    PACKING = enum.auto()  # It packs a result of its `op` into bits, or unpacks it.
    # These two copy a result of their `op`, and do not run it.
    TO_HOST = enum.auto()
    FROM_HOST = enum.auto()

    @property
    def is_copy(self) -> bool:
        return self in (Origin.TO_HOST, Origin.FROM_HOST)


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """One run of an op.

    Attributes:
      inputs: The op's own inputs in order, then anything else that it waits for.
      outputs: The op's own outputs in order, then anything else that others wait for.
      cost: An estimate of its time, in seconds.
      scratch: Bytes that it needs only while it runs.
      recomputable: Whether running it again gives the same result and has no effect.
      anchored: Whether it must keep its order among the anchored nodes, because it has state or
        talks to another device.
      gradient_call: Which call of `GradientTape.gradient` made it, if any.
      seeds_gradient: Whether it makes or first reads the gradient that such a call starts from.
      floating: Whether it runs as early as it can instead of at its place in the list.
      works_for: The engine loop whose working bytes are its `scratch`, if any.
      states_its_order: Whether, though anchored, it waits for nothing but its `inputs`.
      overwrites: The reads of a variable that it writes to. While one is in use, that is a copy.
      is_counted: False if it holds more than its sizes say.
    """

    op: Any
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    kind: Kind = Kind.OTHER
    cost: float = 0.0
    scratch: int = 0
    recomputable: bool = False
    anchored: bool = False
    gradient_call: int | None = None
    seeds_gradient: bool = False
    floating: bool = False
    origin: Origin = Origin.TRACED
    works_for: Request | None = None
    states_its_order: bool = False
    overwrites: tuple[Value, ...] = ()
    is_counted: bool = True

    def reading(self, inputs: Iterable[Value]) -> "Node":
        """The same run of the op, on other inputs."""
        return Node(
            self.op,
            tuple(inputs),
            self.outputs,
            self.kind,
            self.cost,
            self.scratch,
            self.recomputable,
            self.anchored,
            self.gradient_call,
            self.seeds_gradient,
            self.floating,
            self.origin,
            self.works_for,
            self.states_its_order,
            self.overwrites,
            self.is_counted,
        )

    def clone(self, inputs: Iterable[Value]) -> "Node":
        """Another run of the op, with outputs of its own."""
        outputs = tuple(Value(value.size, value.tensor) for value in self.outputs)
        return Node(
            self.op, tuple(inputs), outputs, self.kind, self.cost, self.scratch, origin=Origin.CLONE
        )


Schedule: TypeAlias = Sequence[Node]


@dataclasses.dataclass(frozen=True)
class Dataflow:
    """The live ops of one device.

    Attributes:
      results: Values that outlive the step.
      marked: Values that the user asked to keep.
      requests: Those of the engine loops. The sizes in `nodes` are for their default allowances.
      orders_updates: Whether a plan may place the nodes that follow the last gradient call.
      spared_bytes: What the plain step takes more, since it updates each weight whole.
      masks: The bools made of noise that may be kept as bits.
      swappable: Values that may wait for the backward pass in host memory.
    """

    nodes: Schedule
    results: frozenset[Value]
    marked: frozenset[Value] = frozenset()
    requests: Sequence[Request] = ()
    orders_updates: bool = False
    spared_bytes: int = 0
    swappable: frozenset[Value] = frozenset()
    device: Device = CPU
    masks: frozenset[Value] = frozenset()


def in_running_order(
    items: Sequence[Item], sources_of: Callable[[Item], Iterable[Item]], needed: Iterable[Item]
) -> list[Item]:
    """The `items` that lead to `needed`, in their own order as far as their sources allow."""
    unneeded, pending = set(items), list(needed)
    while pending:
        if (item := pending.pop()) in unneeded:
            unneeded.remove(item)
            pending += sources_of(item)
    unplaced, ordered = set(items) - unneeded, []
    for first in items:
        path = [first] if first in unplaced else []
        unplaced.discard(first)
        while path:
            source = next((item for item in sources_of(path[-1]) if item in unplaced), None)
            if source is None:
                ordered.append(path.pop())
            else:
                unplaced.remove(source)
                path.append(source)
    return ordered


def total_cost(nodes: Iterable[Node]) -> float:
    return sum(node.cost for node in nodes)


def extra_cost(nodes: Iterable[Node]) -> float:
    return total_cost(node for node in nodes if node.origin in (Origin.CLONE, Origin.PACKING))
