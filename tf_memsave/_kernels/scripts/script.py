"""A step as instructions on rows of float32, one row for each member of the batch.

`native/c/script.h` has the same enums and records.
"""

import collections
import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# INPUT is read, OUTPUT starts as zeros, and CARRIED is an output that starts as an input.
Role = enum.IntEnum("Role", "INPUT CARRIED OUTPUT SCRATCH", start=0)
# The shapes are [steps, batch, width], [batch, width], [1, width] and [depth, width].
Extent = enum.IntEnum("Extent", "SPAN STEP SHARED MATRIX", start=0)
# Those before SUM are pointwise: an operand of one column is broadcast, and a truth is 0 or 1.
# UNIFORM is `tf.random.stateless_uniform`, and the first row of `a` has the bits of its seed.
# MATRIX_GRADIENT adds `transpose(a) @ b` to its result, for all steps at once, after the last.
Op = enum.IntEnum(
    "Op",
    """COPY DETACH ADD SUBTRACT MULTIPLY DIVIDE MAXIMUM LESS LESS_EQUAL EQUAL SELECT
    SQRT RSQRT EXP RELU SIGMOID TANH SIGMOID_GRADIENT TANH_GRADIENT
    SUM UNIFORM PRODUCT TRANSPOSED_PRODUCT MATRIX_GRADIENT""",
    start=0,
)


class Buffer(NamedTuple):
    role: Role
    extent: Extent
    width: int
    depth: int = 0


class Value(NamedTuple):
    """Some neighbouring columns of a buffer."""

    buffer: int
    start: int
    width: int

    def columns(self, start: int, width: int) -> "Value":
        return Value(self.buffer, self.start + start, width)


class Instruction(NamedTuple):
    """An operand that the op does not take repeats `a`."""

    op: Op
    result: Value
    a: Value
    b: Value
    c: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.a, self.b, self.c


class Script(NamedTuple):
    """Its inputs and its outputs are in the order of their buffers."""

    buffers: tuple[Buffer, ...]
    code: tuple[Instruction, ...]
    reverses: bool

    def with_role(self, *roles: Role) -> list[int]:
        return [i for i, buffer in enumerate(self.buffers) if buffer.role in roles]

    @property
    def inputs(self) -> list[int]:
        return self.with_role(Role.INPUT, Role.CARRIED)

    @property
    def outputs(self) -> list[int]:
        return self.with_role(Role.CARRIED, Role.OUTPUT)


def needed_for(results: set[int], code: Sequence[Instruction]) -> list[Instruction]:
    """The instructions that the buffers `results` depend on, within one step."""
    needed, found = set(results), []
    for instruction in reversed(code):
        if instruction.result.buffer in needed:
            needed.update(value.buffer for value in instruction.operands)
            found.append(instruction)
    return found[::-1]


def link(
    buffers: Mapping[int, Buffer], code: Sequence[Instruction], reverses: bool
) -> tuple[Script, list[int]]:
    """The script of `code`, and for each of its buffers the key of the first one that it holds.

    Temporaries take over each other's buffers, so that they stay in the cache.
    """
    last_uses = {value.buffer: i for i, line in enumerate(code) for value in line[1:]}
    keys = [key for key, buffer in buffers.items() if buffer.role in (Role.CARRIED, Role.OUTPUT)]
    places = {key: place for place, key in enumerate(keys)}
    free: dict[Buffer, list[int]] = collections.defaultdict(list)
    linked = []
    for i, line in enumerate(code):
        used = dict.fromkeys(value.buffer for value in line[1:])
        for key in (key for key in used if key not in places):
            if not free[buffers[key]]:
                free[buffers[key]].append(len(keys))
                keys.append(key)
            places[key] = free[buffers[key]].pop()
        linked.append(
            Instruction(line.op, *(v._replace(buffer=places[v.buffer]) for v in line[1:]))
        )
        for key in used:
            if last_uses[key] == i and buffers[key][:2] == (Role.SCRATCH, Extent.STEP):
                free[buffers[key]].append(places[key])
    return Script(tuple(buffers[key] for key in keys), tuple(linked), reverses), keys
