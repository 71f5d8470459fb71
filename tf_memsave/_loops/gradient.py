"""Gives the results of a forward sweep their gradient.

`tf.recompute_grad` cannot do this job. It has no place for a kept reserve or a hand-written
backward, and it refuses second-order gradients.
"""

from typing import Any

import tensorflow as tf

from tf_memsave._loops import requests
from tf_memsave._loops.kernel import Inputs, Kernel
from tf_memsave._loops.launch import launch, shares_traces
from tf_memsave._loops.requests import StandIn
from tf_memsave._loops.stand_ins import BackwardStandIn, ForwardStandIn, Swept
from tf_memsave._loops.sweeps.forward import Loop, Saved
from tf_memsave._loops.sweeps.plain import plain_loop, second_order
from tf_memsave._loops.sweeps.stores import ListStore
from tf_memsave._tf import internals, placement
from tf_memsave._tf.aliases import Gradients, Index, Tensors
from tf_memsave._tf.gradients import is_differentiable, with_gradient
from tf_memsave._tf.hooks import own_work
from tf_memsave._tf.shapes import known


def differentiable(
    forward: Swept | ForwardStandIn, inputs: Inputs, most: Index | None = None
) -> tuple[Tensors, Tensors]:
    """Returns the last state and the outputs of `forward`, with the backward sweep as gradient.

    `most` is as for `plain_loop`.
    """
    loop, state, outputs = forward.loop, forward.state, forward.outputs
    flat_inputs, count = tf.nest.flatten(inputs), len(state)
    length = forward.plan.steps if isinstance(forward, Swept) else forward.steps_taken
    steps = tf.convert_to_tensor(length) if shares_traces(loop) else length
    if internals.has_tangents(flat_inputs):
        # Forward mode keeps no history, so there is nothing to save.
        results = launch(loop, plain_loop, steps, inputs, most, sequences=inputs.xs)
        for result, like in zip(tf.nest.flatten(results), [*state, *outputs]):
            result.set_shape(like.shape)
        return results
    stand_in = forward if isinstance(forward, ForwardStandIn) else None
    # An eager tape holds `backward`, which must not keep the outputs alive.
    forward = forward._replace(state=[], outputs=[]) if isinstance(forward, Swept) else forward
    scope = tf.get_current_name_scope()
    state_shapes = [value.shape for value in state]

    def backward(d_results: Gradients, wanted: list[bool]) -> Gradients:
        d_results = [d if d is None else tf.convert_to_tensor(d) for d in d_results]
        with own_work(), tf.name_scope(f"{scope}/backward/" if scope else "backward"):
            is_watched = internals.is_watched([x for x in flat_inputs + d_results if x is not None])
            with internals.stop_recording():
                wanted_inputs = tf.nest.pack_sequence_as(inputs, wanted)
                found, maker = sweep(d_results, wanted_inputs, is_watched)
            if is_watched:
                # The plain loop lists its slices in another order, so only their sum is comparable.
                found = [g if g is None else tf.convert_to_tensor(g) for g in found]
            found = _twice_differentiable(loop, steps, most, inputs, d_results, found, maker)
            for i, constant in enumerate(inputs.constants if loop.gives_zeros else ()):
                if wanted[i] and found[i] is None:
                    found[i] = tf.zeros_like(constant)
            return found

    def sweep(
        d_results: Gradients, wanted: Inputs, is_dense: bool
    ) -> tuple[Gradients, StandIn | None]:
        d_state, d_outputs = d_results[:count], d_results[count:]
        skipped = stand_in.skipped_outputs if stand_in else ()
        d_outputs = [None if i in skipped else d for i, d in enumerate(d_outputs)]
        loop.kernel.require_gradients(wanted)
        flowing, reached = _flow(loop.kernel, d_state, d_outputs)
        d_state = [
            tf.zeros_like(start) if flows and d is None else d
            for d, start, flows in zip(d_state, inputs.state, flowing)
        ]
        for d, shape in zip(d_state, state_shapes):
            if d is not None:
                d.set_shape(shape)
        needed = tf.nest.map_structure(lambda a, b: bool(a and b), wanted, reached)
        arguments = inputs, d_state, d_outputs, needed._replace(state=flowing)
        found, maker = _sweep_backward(forward, arguments, is_dense)
        # With no step at all, the first state is the last.
        connected = reached.state if known(length) else flowing
        d_start = [d if connects else None for d, connects in zip(found.state, connected)]
        gradients = [*found.constants, *d_start, *found.xs]
        for gradient, x in zip(gradients, flat_inputs):
            if isinstance(gradient, tf.Tensor):
                gradient.set_shape(x.shape)
        return gradients, maker

    results = _with_gradient([*state, *outputs], flat_inputs, backward, stand_in)
    return results[:count], results[count:]


def _sweep_backward(
    forward: Swept | ForwardStandIn, arguments: Any, is_dense: bool
) -> tuple[Inputs, StandIn | None]:
    """The gradients, and the stand-in whose results they are unless they are built at once."""
    if isinstance(forward, Swept):
        return forward.backward(*arguments), None
    is_beside = forward.op.graph is tf.compat.v1.get_default_graph()
    if not (is_beside and requests.can_wait(arguments) and any(tf.nest.flatten(arguments[-1]))):
        return forward.swept.backward(*arguments), None
    loop = forward.loop
    sparse = frozenset(() if is_dense or loop.control.in_xla else loop.kernel.sparse_constants)
    stand_in = BackwardStandIn(forward, sparse, *arguments)
    return stand_in.gradients, stand_in


def _with_gradient(
    outputs: Tensors, inputs: Tensors, backward: Any, stand_in: StandIn | None
) -> Tensors:
    """`with_gradient` for lists that also have ints, bools and None, which it passes by."""
    sources = [i for i, x in enumerate(inputs) if x is not None and is_differentiable(x.dtype)]
    targets = [i for i, y in enumerate(outputs) if y is not None and is_differentiable(y.dtype)]
    if not (sources and targets):
        return outputs
    output_count, input_count = len(outputs), len(inputs)

    def backward_of_floats(gradients: Gradients, wanted: list[bool]) -> Gradients:
        given, flags = dict(zip(targets, gradients)), dict(zip(sources, wanted))
        found = backward(
            [given.get(i) for i in range(output_count)],
            [flags.get(i, False) for i in range(input_count)],
        )
        return [found[i] for i in sources]

    attach = stand_in.with_gradient if stand_in else with_gradient
    results = attach(
        [outputs[i] for i in targets], [inputs[i] for i in sources], backward_of_floats
    )
    replaced = dict(zip(targets, results))
    return [replaced.get(i, y) for i, y in enumerate(outputs)]


def detached(loop: Loop, saved: Saved, state: Tensors) -> Saved:
    """A persistent tape outside a `tf.function` would differentiate the forward sweep for these."""
    if tf.executing_eagerly():
        return saved
    return tf.nest.map_structure(
        lambda x: placement.detached_in_place(x) if tf.is_tensor(x) else x,
        loop.control.at_home(saved._replace(stacked=_stacked(loop, saved, state))),
    )


def _stacked(loop: Loop, saved: Saved, state: Tensors) -> Tensors | None:
    """A tape outside a function makes zeros on the GPU for each list that the function returns.

    So swapped checkpoints leave it as dense tensors. With the tape inside, these are pruned.
    """
    keeps_shapes = loop.kernel.is_polymorphic or all(x.shape.is_fully_defined() for x in state)
    if not (loop.control.swap and isinstance(saved.checkpoints, list) and keeps_shapes):
        return None
    store = ListStore(state, loop.control.swap)
    return store.stack(saved.checkpoints, [*map(tf.shape, state)])


def _flow(kernel: Kernel, d_state: Gradients, d_outputs: Gradients) -> tuple[list[bool], Inputs]:
    """Which parts of the state carry a gradient at some step, and which inputs it reaches."""
    flowing, outputs = ([d is not None for d in group] for group in (d_state, d_outputs))
    while True:
        reached = kernel.reached(flowing, outputs)
        grown = [a or b for a, b in zip(flowing, reached.state)]
        if grown == flowing:
            return flowing, reached
        flowing = grown


def _twice_differentiable(
    loop: Loop,
    steps: Index,
    most: Index | None,
    inputs: Inputs,
    d_results: Gradients,
    gradients: Gradients,
    stand_in: StandIn | None,
) -> Gradients:
    """Gives the `gradients` a gradient of their own: autodiff of the plain loop."""
    sources = [*tf.nest.flatten(inputs), *d_results]
    # The gradient of a function's backward graph can reach only the tensors of that graph.
    steps, most, inputs = tf.nest.map_structure(_in_this_graph, (steps, most, inputs))
    sparse = {i: g for i, g in enumerate(gradients) if isinstance(g, tf.IndexedSlices)}

    @own_work()
    def backward(dd_inputs: Gradients, wanted: list[bool]) -> Gradients:
        dd_inputs = [d if d is None else tf.convert_to_tensor(d) for d in dd_inputs]
        for i, slices in sparse.items():
            if dd_inputs[i] is not None:
                dd_inputs[i] = _for_sum_of(slices, dd_inputs[i])
        sequences = [
            *inputs.xs,
            *d_results[len(inputs.state) :],
            *dd_inputs[::-1][: len(inputs.xs)],
        ]
        found = launch(
            loop, second_order, steps, most, inputs, d_results, dd_inputs, sequences=sequences
        )
        for gradient, source in zip(found, sources):
            if isinstance(gradient, tf.Tensor):
                gradient.set_shape(source.shape)
        return found

    values = [g.values if i in sparse else g for i, g in enumerate(gradients)]
    results = _with_gradient(values, sources, backward, stand_in)
    for i, g in sparse.items():
        results[i] = tf.IndexedSlices(results[i], g.indices, g.dense_shape)
    return results


def _for_sum_of(slices: tf.IndexedSlices, d_values: tf.Tensor) -> tf.Tensor:
    """Turns a gradient for each slice into one for their sum, which the plain loop shares."""
    rows, count = slices.indices, slices.dense_shape[0]
    largest = tf.math.unsorted_segment_max(d_values, rows, count)
    shared = tf.gather(largest, rows)
    check = tf.debugging.Assert(
        ~tf.reduce_any(d_values < shared),
        [
            "tf.gradients differentiates the sparse gradient of a checkpointed loop only as a "
            "whole. Pass it through tf.convert_to_tensor in place of using its values."
        ],
    )
    with tf.control_dependencies([check]):
        uses = tf.math.unsorted_segment_sum(tf.ones_like(d_values), rows, count)
        return tf.where(uses > 0, largest, tf.zeros_like(largest))


def _in_this_graph(value: Any) -> Any:
    return tf.identity(value) if tf.is_symbolic_tensor(value) else value
