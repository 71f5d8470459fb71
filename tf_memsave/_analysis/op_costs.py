"""How an op uses memory and how long it takes, in the planner's terms."""

import math
from collections.abc import Callable
from typing import TypeAlias

import tensorflow as tf

from tf_memsave._schedule.devices import Device
from tf_memsave._schedule.steps.dataflow import Kind
from tf_memsave._tf import traits
from tf_memsave._tf.traits import Trait

ShapeOf: TypeAlias = Callable[[tf.Tensor], tuple[int, ...]]


def kind_of(op: tf.Operation, shape_of: ShapeOf) -> Kind:
    if traits.is_view(op, shape_of):
        return Kind.VIEW
    if traits.has(op, Trait.POINTWISE | Trait.IN_PLACE):
        return Kind.ELEMENTWISE
    if traits.has(op, traits.PRODUCT):
        return Kind.PRODUCT
    if traits.has(op, Trait.FORWARDS):
        return Kind.FORWARDING
    return Kind.SHAPE if traits.has(op, Trait.SHAPE) else Kind.OTHER


def cost_of(op: tf.Operation, kind: Kind, traffic: int, shape_of: ShapeOf, device: Device) -> float:
    """The op's time, in the bytes that could be moved meanwhile. It moves `traffic` itself."""
    if kind in (Kind.VIEW, Kind.FORWARDING, Kind.SHAPE) or traits.has(op, Trait.RESIDENT):
        return 0
    if kind is Kind.PRODUCT:
        work = traffic + 2 * _multiplications(op, shape_of) / device.flops_per_byte
    elif "Random" in op.type or "TruncatedNormal" in op.type:
        work = traffic * device.random_passes
    else:
        work = traffic * (2 if traits.has(op, Trait.SLOW) else 1)
    return device.launch_bytes + work


def _multiplications(op: tf.Operation, shape_of: ShapeOf) -> float:
    inputs = [shape_of(tensor) for tensor in op.inputs]
    output = shape_of(op.outputs[0])
    if traits.has(op, Trait.MATRIX_PRODUCT) and op.type != "Einsum":
        return math.prod(output) * math.prod(inputs[0][-2:]) / max(math.prod(output[-2:-1]), 1)
    if op.type == "Einsum":
        terms = op.get_attr("equation").decode().split("->")[0].split(",")
        kept = op.get_attr("equation").decode().partition("->")[2]
        summed: dict[str, int] = {}
        for term, shape in zip(terms, inputs):
            before, _, after = term.partition("...")
            summed.update([*zip(before, shape), *zip(after[::-1], shape[::-1])])
        return math.prod(output) * math.prod(n for label, n in summed.items() if label not in kept)
    if traits.has(op, Trait.FACTORISATION):
        return math.prod(inputs[0]) * math.prod(inputs[-1][-1:])
    features = output if traits.has(op, Trait.CONVOLUTION) else inputs[2]
    kernel = output if traits.has(op, Trait.CONVOLUTION_FILTER_GRADIENT) else inputs[1]
    return math.prod(features) * math.prod(kernel[: -2 if "Depthwise" in op.type else -1])
