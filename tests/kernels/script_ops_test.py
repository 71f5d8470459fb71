"""The op that runs a script, on every instruction set, against its substitute in plain ops."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from tf_memsave._kernels.native import library
from tf_memsave._kernels.scripts import ops, portability
from tf_memsave._kernels.scripts.script import Buffer, Extent, Instruction, Op, Role, Script, Value
from tf_memsave._loops.kernel import Span

LIBRARY = library.load()
pytestmark = pytest.mark.skipif(isinstance(LIBRARY, str), reason=str(LIBRARY))


def script_with_every_op(width):
    """Each op has an output. The last operands are a column, a shared row and a matrix."""
    buffers = [Buffer(Role.INPUT, Extent.SPAN, width + 1), Buffer(Role.INPUT, Extent.SHARED, width)]
    buffers += [Buffer(Role.INPUT, Extent.MATRIX, width, width)]
    buffers += [Buffer(Role.SCRATCH, Extent.SPAN, width + 1)]
    x, column, shared = Value(0, 1, width), Value(0, 0, 1), Value(1, 0, width)
    matrix, kept = Value(2, 0, width), Value(3, 1, width)
    code = [Instruction(Op.COPY, kept, x, x, x)]
    seconds = {Op.PRODUCT: matrix, Op.TRANSPOSED_PRODUCT: matrix, Op.MATRIX_GRADIENT: kept}
    for op in Op:
        extent = Extent.MATRIX if op == Op.MATRIX_GRADIENT else Extent.SPAN
        buffers.append(Buffer(Role.OUTPUT, extent, 1 if op == Op.SUM else width, width))
        result = Value(len(buffers) - 1, 0, buffers[-1].width)
        first = Value(0, 0, 2) if op == Op.UNIFORM else x
        code.append(Instruction(op, result, first, seconds.get(op, shared), column))
    return Script(tuple(buffers), tuple(code), reverses=True)


def run(script, batch, values=None, function=ops.run, **settings):
    rng = np.random.default_rng(0)
    shapes = [ops.shape_of(script.buffers[i], 3, batch) for i in script.inputs]
    inputs = [
        tf.constant(rng.choice(values, s) if values else rng.normal(size=s), "float32")
        for s in shapes
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "settings", functools.partial(dict, library.settings(), **settings))
        return function(script, inputs, Span([], 3, tf.range(3)), batch)


@pytest.mark.parametrize(("batch", "width"), [(1, 1), (7, 19), (131, 70), (3, 270)])
def test_every_op_on_every_instruction_set_and_any_number_of_threads(batch, width):
    script = script_with_every_op(width)
    expected = run(script, batch, function=portability.run)
    for instructions in LIBRARY.instruction_sets:
        alone, shared = (run(script, batch, instructions=instructions, threads=n) for n in (1, 5))
        for op, a, b, e in zip(Op, alone, shared, expected, strict=True):
            np.testing.assert_array_equal(a, b, err_msg=op.name)
            scale = np.nanmax(np.abs(e), initial=0)
            np.testing.assert_allclose(
                a, e, rtol=0, atol=2e-6 * scale * (op != Op.UNIFORM), err_msg=op.name
            )


def test_pointwise_ops_at_zero_infinity_and_nan():
    script, values = script_with_every_op(64), [0, 1, -1, 88.6, 89, -80, np.inf, -np.inf, np.nan]
    expected = run(script, 8, values, portability.run)
    for instructions in LIBRARY.instruction_sets:
        actual = run(script, 8, values, instructions=instructions)
        for op, a, e in zip(list(Op)[: Op.SUM], actual, expected):
            np.testing.assert_allclose(a, e, rtol=1e-6, atol=1e-30, err_msg=op.name)


@pytest.mark.parametrize(
    "wrong",
    [
        {"a": Value(0, 2, 4)},
        {"a": Value(99, 0, 4)},
        {"b": Value(0, 0, 3)},
        {"result": Value(0, 0, 4)},
        {"op": Op.PRODUCT},
        {"op": Op.UNIFORM},
        {"op": Op.MATRIX_GRADIENT},
        {"op": len(Op)},
    ],
)
def test_a_wrong_instruction_is_refused(wrong):
    script = script_with_every_op(4)
    with pytest.raises(tf.errors.InvalidArgumentError, match="Instruction 0 of the script"):
        run(script._replace(code=(script.code[0]._replace(**wrong),)), 2)
