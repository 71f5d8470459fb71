"""A script as one native op, and back."""

import itertools
from typing import Any

from tf_memsave._kernels.native import library
from tf_memsave._kernels.scripts.script import Buffer, Extent, Instruction, Op, Role, Script, Value
from tf_memsave._loops.kernel import Span
from tf_memsave._tf.aliases import Index, Tensors
from tf_memsave._tf.shapes import dimensions, known

NAME = "MemsaveScript"
# The inputs and outputs of one op, as in native/c/script_op.h.
MOST_TENSORS = 252


def run(script: Script, inputs: Tensors, span: Span, batch: Index) -> Tensors:
    [length] = dimensions(span.offsets)
    outputs = library.require().ops.MemsaveScript(
        count=span.count,
        shape=[length, batch],
        inputs=inputs,
        buffers=[*map(int, itertools.chain(*script.buffers))],
        code=[int(n) for op, *values in script.code for n in itertools.chain([op], *values)],
        reverses=script.reverses,
        output_count=len(script.outputs),
        **library.settings(),
    )
    for output, place in zip(outputs, script.outputs):
        output.set_shape(shape_of(script.buffers[place], known(length), known(batch)))
    return outputs


def shape_of(buffer: Buffer, length: Any, batch: Any) -> list[Any]:
    rows = {Extent.SPAN: [length, batch], Extent.STEP: [batch], Extent.SHARED: [1]}
    return [*rows.get(buffer.extent, [buffer.depth]), buffer.width]


def script_of(node: Any) -> Script:
    def records(numbers: Any, size: int) -> Any:
        return zip(*[iter(numbers)] * size)

    buffers = [
        Buffer(Role(role), Extent(extent), width, depth)
        for role, extent, width, depth in records(node.attr["buffers"].list.i, 4)
    ]
    code = [
        Instruction(Op(op), *itertools.starmap(Value, records(values, 3)))
        for op, *values in records(node.attr["code"].list.i, 13)
    ]
    return Script(tuple(buffers), tuple(code), node.attr["reverses"].b)
