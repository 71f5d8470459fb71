"""A substitute in plain ops for the native one, for a graph that leaves the process."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_memsave._kernels.scripts import ops
from tf_memsave._kernels.scripts.script import Extent, Op, Script, Value
from tf_memsave._kernels.spans import over_steps, rows_at
from tf_memsave._loops.kernel import Span
from tf_memsave._tf import export
from tf_memsave._tf.aliases import Index, Tensors

_PLAIN: dict[Op, Callable[..., tf.Tensor]] = {
    Op.COPY: lambda a, *_: a,
    Op.DETACH: lambda a, *_: a,
    Op.ADD: lambda a, b, _: a + b,
    Op.SUBTRACT: lambda a, b, _: a - b,
    Op.MULTIPLY: lambda a, b, _: a * b,
    Op.DIVIDE: lambda a, b, _: a / b,
    Op.MAXIMUM: lambda a, b, _: tf.maximum(a, b),
    Op.LESS: lambda a, b, _: a < b,
    Op.LESS_EQUAL: lambda a, b, _: a <= b,
    Op.EQUAL: lambda a, b, _: tf.equal(a, b),
    Op.SELECT: lambda a, b, c: tf.where(tf.not_equal(a, 0), b, c),
    Op.SQRT: lambda a, *_: tf.sqrt(a),
    Op.RSQRT: lambda a, *_: tf.math.rsqrt(a),
    Op.EXP: lambda a, *_: tf.exp(a),
    Op.RELU: lambda a, *_: tf.nn.relu(a),
    Op.SIGMOID: lambda a, *_: tf.sigmoid(a),
    Op.TANH: lambda a, *_: tf.tanh(a),
    Op.SIGMOID_GRADIENT: lambda y, d, _: d * y * (1 - y),
    Op.TANH_GRADIENT: lambda y, d, _: d * (1 - y * y),
    Op.SUM: lambda a, *_: tf.reduce_sum(a, 1, keepdims=True),
    Op.PRODUCT: lambda a, b, _: tf.matmul(a, b),
    Op.TRANSPOSED_PRODUCT: lambda a, b, _: tf.matmul(a, b, transpose_b=True),
    Op.MATRIX_GRADIENT: lambda a, b, _: tf.matmul(a, b, transpose_a=True),
}


def register_substitute() -> None:
    export.register(ops.NAME, _plain_script)


def run(script: Script, inputs: Tensors, span: Span, batch: Index) -> Tensors:
    """What `ops.run` gives."""
    given = dict(zip(script.inputs, inputs))

    def zeros(place: int) -> tf.Tensor:
        return tf.zeros(ops.shape_of(script.buffers[place], None, batch)[-2:])

    def is_span(place: int) -> bool:
        return script.buffers[place].extent == Extent.SPAN

    def step(t: Index, carry: dict[int, tf.Tensor]) -> Any:
        held = {place: rows_at(t, x) if is_span(place) else x for place, x in given.items()} | carry

        def whole(place: int) -> tf.Tensor:
            return held[place] if place in held else zeros(place)

        def read(value: Value) -> tf.Tensor:
            return whole(value.buffer)[:, value.start : value.start + value.width]

        for op, result, *operands in script.code:
            values, old = [*map(read, operands)], whole(result.buffer)
            if op == Op.MATRIX_GRADIENT:
                values[0] = tf.broadcast_to(values[0], [batch, operands[0].width])
                held[result.buffer] = old + _PLAIN[op](*values)
                continue
            shape = [batch, result.width]
            new = _uniform(shape, values[0]) if op == Op.UNIFORM else _PLAIN[op](*values)
            new = tf.broadcast_to(tf.cast(new, tf.float32), shape)
            parts = old[:, : result.start], new, old[:, result.start + result.width :]
            held[result.buffer] = tf.concat(parts, 1)
        rows = {place: held[place] for place in script.outputs if is_span(place)}
        return {place: held[place] for place in carry}, rows

    carry = {i: given[i] if i in given else zeros(i) for i in script.outputs if not is_span(i)}
    carry, rows = over_steps(step, carry, span, script.reverses)
    return [(carry | rows)[place] for place in script.outputs]


def _uniform(shape: list[Index], seeds: tf.Tensor) -> tf.Tensor:
    return tf.random.stateless_uniform(shape, tf.reduce_sum(tf.bitcast(seeds[:1], tf.int32), 0))


def _plain_script(node: Any) -> Any:
    script = ops.script_of(node)

    def memsave_script(count: tf.Tensor, shape: tf.Tensor, *inputs: tf.Tensor) -> Tensors:
        return run(script, list(inputs), Span([], count, tf.range(shape[0])), shape[1])

    specs = [tf.TensorSpec([], tf.int32), tf.TensorSpec([2], tf.int32)]
    specs += [tf.TensorSpec(ops.shape_of(script.buffers[i], None, None)) for i in script.inputs]
    return tf.function(memsave_script, autograph=False).get_concrete_function(*specs)
