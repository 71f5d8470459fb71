"""Finds out whether a loop keeps its shapes where sizes are unknown. The engine needs that.

Shapes are inferred once more, with a number in place of each unknown size. Sizes that the graph
shows to be equal get the same number. If the shapes hold only when others are equal too, as the
rows of a carry and of what is added to it, a run has to tell.
"""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence

import tensorflow as tf

from tf_memsave._analysis.inference import Inference
from tf_memsave._analysis.rules import RULES
from tf_memsave._program.pure import PureProgram
from tf_memsave._program.rule import detached_graph
from tf_memsave._schedule import costs
from tf_memsave._tf.aliases import Tensors
from tf_memsave._trace.loops.traced_while import LeftAlone

# No slice or window is likely to have this size.
_ODD_SIZE = 1009


@dataclasses.dataclass(frozen=True)
class _Size:
    """An unknown size in one of a program's inputs.

    Attributes:
        axis: counts from the end, so it is the same in a row and in the stack of rows. It is None
            for the value of a captured integer, which is most often the batch size.
    """

    position: int
    axis: int | None

    def of(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.cast(tensor if self.axis is None else tf.shape(tensor)[self.axis], tf.int64)


# The sizes of a group are equal.
_Groups = list[list[_Size]]


def require_steady_shapes(program: PureProgram, carry_count: int) -> None:
    """Each carry and each output must keep its shape, at least if all unknown sizes are equal."""
    before, after = program.arg_specs[:carry_count], program.output_specs
    is_steady = all(x.shape.rank is not None for x in after) and all(
        new.shape.is_subtype_of(old.shape) for old, new in zip(before, after)
    )
    if is_steady and not _is_static(program):
        is_steady = _holds(program, carry_count, [list(_unknown_sizes(program))])
    if not is_steady:
        raise LeftAlone("what it carries or collects may change its shape from step to step")


def run_time_check(
    program: PureProgram, carry_count: int, args: Tensors, captured: Tensors
) -> tf.Tensor | None:
    """An int32 that is 1 if the shapes are sure to hold and else 0, or None if they always do.

    `program` has passed `require_steady_shapes`. A stack of rows may stand for an argument.
    """
    if _is_static(program):
        return None
    inputs = [*args, *captured]
    sizes = [size for size in _unknown_sizes(program) if size.position < len(inputs)]
    proven = _provably_equal(sizes, inputs)

    def holds(parts: Sequence[_Groups]) -> bool:
        groups = [list(itertools.chain(*part)) for part in parts]
        # In one order, a slice up to another size may happen to take everything.
        return all(_holds(program, carry_count, order) for order in (groups, groups[::-1]))

    differences = [
        tf.abs(size.of(inputs[size.position]) - first.of(inputs[first.position]))
        for (first, *_), *others in _finest_parts(proven, holds)
        for size, *_ in others
    ]
    # Integer ops only, so that the planner can work the result out from shapes.
    return tf.cast(1 - tf.minimum(tf.add_n(differences), 1), tf.int32) if differences else None


def has_rows_of(tensor: tf.Tensor, batch: tf.Tensor) -> bool:
    """Whether the graph shows that each unknown size of `tensor` is the length of `batch`."""
    rank = len(tensor.shape)
    unknown = [_Size(1, axis) for axis in range(-rank, 0) if tensor.shape[axis] is None]
    rows = _Size(0, -batch.shape.rank)
    return not unknown or len(_provably_equal([rows, *unknown], [batch, tensor])) == 1


def _is_static(program: PureProgram) -> bool:
    return all(x.shape.is_fully_defined() for x in program.output_specs)


def _specs(program: PureProgram) -> list[tf.TensorSpec]:
    return [*program.arg_specs, *program.captured_specs, *program.state_specs]


def _unknown_sizes(program: PureProgram) -> Iterator[_Size]:
    captured = range(len(program.arg_specs), len(_specs(program)) - len(program.state_specs))
    for position, spec in enumerate(_specs(program)):
        if position in captured and spec.dtype in (tf.int32, tf.int64) and spec.shape.rank == 0:
            yield _Size(position, None)
        for axis in range(-(spec.shape.rank or 0), 0):
            if spec.shape[axis] is None:
                yield _Size(position, axis)


def _holds(program: PureProgram, carry_count: int, groups: _Groups) -> bool:
    """Whether the shapes hold if each group has a size of its own."""
    numbers = {size: _ODD_SIZE + 2 * i**2 for i, group in enumerate(groups) for size in group}

    def example(position: int, spec: tf.TensorSpec) -> tf.Tensor:
        if (value := numbers.get(_Size(position, None))) is not None:
            return tf.constant(value, spec.dtype)
        axes = range(-(spec.shape.rank or 0), 0)
        shape = [numbers.get(_Size(position, axis), spec.shape[axis]) for axis in axes]
        return tf.compat.v1.placeholder(spec.dtype, shape or spec.shape)

    with detached_graph("shapes").as_default():
        inputs = itertools.starmap(example, enumerate(_specs(program)))
        args, captured, state = (
            list(itertools.islice(inputs, len(specs)))
            for specs in (program.arg_specs, program.captured_specs, program.state_specs)
        )
        try:
            results, _ = program(args, captured, state, first_run=False)
        except ValueError:  # Some unknown size cannot be just any number.
            return False
    return all(x.shape.is_fully_defined() for x in results) and all(
        new.shape == old.shape for old, new in zip(args[:carry_count], results)
    )


def _provably_equal(sizes: list[_Size], inputs: Tensors) -> _Groups:
    traced = [x for size in sizes if tf.is_symbolic_tensor(x := inputs[size.position])]
    inference = Inference(_shaping_ops(traced), lambda op: RULES.get(op.type))

    def extent(size: _Size) -> Hashable:
        tensor = inputs[size.position]
        if not tf.is_symbolic_tensor(tensor):
            return size
        if size.axis is None:
            return size if (value := inference.known_value(tensor)) is None else value.item()
        return size if (dims := inference.exact_dims(tensor)) is None else dims[size.axis]

    groups: dict[Hashable, list[_Size]] = {}
    for size in sizes:
        groups.setdefault(extent(size), []).append(size)
    return list(groups.values())


def _shaping_ops(tensors: Tensors) -> list[tf.Operation]:
    """The ops from which the unknown sizes of `tensors` come, in running order."""
    found: set[tf.Operation] = set()
    pending = list(tensors)
    while pending:
        x = pending.pop()
        if x.op not in found and (x.dtype.is_integer or not x.shape.is_fully_defined()):
            found.add(x.op)
            pending += x.op.inputs
    graphs = dict.fromkeys(x.graph for x in tensors)
    return [op for graph in graphs for op in graph.get_operations() if op in found]


def _finest_parts(groups: _Groups, holds: Callable[[Sequence[_Groups]], bool]) -> list[_Groups]:
    """Splits `groups` into parts that `holds` accepts. It is known to accept them all in one."""
    apart = [[group] for group in groups]
    if len(groups) < 2 or holds(apart):
        return apart
    parts: list[_Groups] = []
    rest = groups
    subsets = (itertools.combinations(groups, count) for count in range(1, len(groups) // 2 + 1))
    for subset in itertools.islice(itertools.chain(*subsets), costs.MOST_SHAPE_TRIALS):
        others = [group for group in rest if group not in subset]
        is_new = others and len(others) == len(rest) - len(subset)
        if is_new and holds([*parts, list(subset), others]):
            parts, rest = [*parts, list(subset)], others
    return [*parts, rest]
