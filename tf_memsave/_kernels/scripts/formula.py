"""Writes instructions, each into a buffer of its own."""

import dataclasses
from collections.abc import Sequence

from tf_memsave._kernels.scripts.script import Buffer, Extent, Instruction, Op, Role, Value


@dataclasses.dataclass
class Formula:
    """Instructions and their buffers.

    Attributes:
        numbers: the shared input that holds each number which the instructions name.
    """

    buffers: list[Buffer] = dataclasses.field(default_factory=list)
    code: list[Instruction] = dataclasses.field(default_factory=list)
    numbers: dict[float, Value] = dataclasses.field(default_factory=dict)

    def __call__(self, op: Op, *operands: Value | float, width: int | None = None) -> Value:
        values = [self._value(operand) for operand in operands]
        result = self.temporary(width or max(value.width for value in values))
        self.write(op, result, *values)
        return result

    def copy(self) -> "Formula":
        return Formula([*self.buffers], [*self.code], {**self.numbers})

    def new(self, role: Role, extent: Extent, width: int, depth: int = 0) -> Value:
        self.buffers.append(Buffer(role, extent, width, depth))
        return Value(len(self.buffers) - 1, 0, width)

    def temporary(self, width: int) -> Value:
        return self.new(Role.SCRATCH, Extent.STEP, width)

    def keep(self, buffer: int, role: Role) -> None:
        """Gives a buffer room for all steps."""
        self.buffers[buffer] = Buffer(role, Extent.SPAN, self.buffers[buffer].width)

    def write(self, op: Op, result: Value, *operands: Value | float) -> None:
        values = [self._value(operand) for operand in operands]
        self.code.append(Instruction(op, result, *(values + values[:1] * 2)[:3]))

    def joined(self, parts: Sequence[Value]) -> Value:
        if len(parts) == 1:
            return parts[0]
        whole, start = self.temporary(sum(part.width for part in parts)), 0
        for part in parts:
            self.write(Op.COPY, whole.columns(start, part.width), part)
            start += part.width
        return whole

    def _value(self, operand: Value | float) -> Value:
        if isinstance(operand, Value):
            return operand
        if operand not in self.numbers:
            self.numbers[operand] = self.new(Role.INPUT, Extent.SHARED, 1)
        return self.numbers[operand]
