"""Differentiates a formula, by the rules of TensorFlow's own gradient functions."""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence

from tf_memsave._kernels.scripts.formula import Formula
from tf_memsave._kernels.scripts.script import Instruction, Op, Value


def _zero_stays(f: Formula, d: Value, gradient: Value) -> Value:
    """The slope of a root is infinite at zero, and yet a masked one has a finite gradient."""
    return f(Op.SELECT, f(Op.EQUAL, d, 0), 0, gradient)


def _routed(f: Formula, condition: Value, d: Value) -> list[Value]:
    return [f(Op.SELECT, condition, d, 0), f(Op.SELECT, condition, 0, d)]


def _times(f: Formula, *factors: Value | float) -> Value:
    return functools.reduce(functools.partial(f, Op.MULTIPLY), factors)  # type: ignore[return-value]


# From an instruction and the gradient of its result, those of its operands.
_RULES: dict[Op, Callable[[Formula, Instruction, Value], Sequence[Value | None]]] = {
    Op.COPY: lambda f, i, d: [d],
    Op.ADD: lambda f, i, d: [d, d],
    Op.SUBTRACT: lambda f, i, d: [d, _times(f, d, -1)],
    Op.MULTIPLY: lambda f, i, d: [_times(f, d, i.b), _times(f, d, i.a)],
    Op.DIVIDE: lambda f, i, d: [
        f(Op.DIVIDE, d, i.b),
        _times(f, f(Op.DIVIDE, i.result, i.b), d, -1),
    ],
    Op.MAXIMUM: lambda f, i, d: _routed(f, f(Op.LESS_EQUAL, i.b, i.a), d),
    Op.SELECT: lambda f, i, d: [None, *_routed(f, i.a, d)],
    Op.SQRT: lambda f, i, d: [_zero_stays(f, d, f(Op.DIVIDE, _times(f, d, 0.5), i.result))],
    Op.RSQRT: lambda f, i, d: [
        _zero_stays(f, d, _times(f, _times(f, i.result, i.result, -0.5), _times(f, i.result, d)))
    ],
    Op.EXP: lambda f, i, d: [_times(f, d, i.result)],
    Op.RELU: lambda f, i, d: [_times(f, d, f(Op.LESS, 0, i.result))],
    Op.SIGMOID: lambda f, i, d: [f(Op.SIGMOID_GRADIENT, i.result, d)],
    Op.TANH: lambda f, i, d: [f(Op.TANH_GRADIENT, i.result, d)],
    Op.SUM: lambda f, i, d: [f(Op.COPY, d, width=i.a.width)],
    Op.PRODUCT: lambda f, i, d: [f(Op.TRANSPOSED_PRODUCT, d, i.b, width=i.a.width)],
}


class Gradient:
    """Adds to `formula` the instructions that take the `seeds` back through `code`.

    Attributes:
        factors: for each matrix, the pairs of a left operand and the gradient of its product.
    """

    def __init__(
        self, formula: Formula, code: Sequence[Instruction], seeds: Sequence[tuple[Value, Value]]
    ) -> None:
        self._formula = formula
        # For each buffer: a first column, and a term of the gradient from there on.
        self._terms: dict[int, list[tuple[int, Value]]] = collections.defaultdict(list)
        self.factors: dict[Value, list[tuple[Value, Value]]] = collections.defaultdict(list)
        for value, seed in seeds:
            self._add(value, seed)
        for instruction in reversed(code):
            if instruction.op not in _RULES or (d := self.of(instruction.result)) is None:
                continue
            terms = _RULES[instruction.op](formula, instruction, d)
            for operand, term in zip(instruction.operands, terms):
                if term is not None:
                    self._add(operand, term)
            if instruction.op == Op.PRODUCT:
                self.factors[instruction.b].append((instruction.a, d))

    def of(self, value: Value) -> Value | None:
        """The sum of the terms so far, if there are any."""
        terms, end = self._terms[value.buffer], value.start + value.width
        edges = {edge for start, term in terms for edge in (start, start + term.width)}
        cuts = sorted({value.start, end, *(edge for edge in edges if value.start < edge < end)})
        pieces = {
            (low, high): [
                term.columns(low - start, high - low)
                for start, term in terms
                if start <= low < start + term.width
            ]
            for low, high in itertools.pairwise(cuts)
        }
        if not any(pieces.values()):
            return None
        add = functools.partial(self._formula, Op.ADD)
        sums = [
            functools.reduce(add, parts) if parts else self._formula(Op.COPY, 0, width=high - low)
            for (low, high), parts in pieces.items()
        ]
        return self._formula.joined(sums)

    def _add(self, value: Value, term: Value) -> None:
        if term.width > value.width:  # The value was broadcast.
            term = self._formula(Op.SUM, term, width=1)
        self._terms[value.buffer].append((value.start, term))
