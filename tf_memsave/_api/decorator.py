"""`checkpoint_gradients`: picks the checkpoints of a whole training step."""

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_memsave._budget.batch_watch import BatchWatch
from tf_memsave._budget.keeper import BudgetKeeper
from tf_memsave._budget.xla import fitting
from tf_memsave._budget.xla.trial import StepCall
from tf_memsave._compiler.options import StepOptions
from tf_memsave._loops import requests
from tf_memsave._schedule.budget import BudgetLike
from tf_memsave._tf import internals
from tf_memsave._trace import hooks, retracing, tracing


def checkpoint_gradients(
    step: Callable[..., Any] | None = None,
    /,
    *,
    checkpoints: str | Sequence[str] = "memory",
    memory_budget: BudgetLike | None = None,
    chunking: bool = True,
    swap_memory: bool = False,
) -> Any:
    """Makes a `tf.GradientTape` training step recompute activations instead of storing them.

    It goes above or below `tf.function`, on a `train_step` method, or alone, and then the step
    becomes a `tf.function`. The method is that of Chen et al., "Training Deep Nets with Sublinear
    Memory Cost" (2016), with the cuts of Beaumont et al., "Optimal checkpointing for heterogeneous
    chains" (2019).

    >>> model = keras.Sequential([keras.layers.Dense(8, "tanh") for _ in range(16)])
    >>> model.build((None, 8))
    >>> @ms.checkpoint_gradients
    ... def gradients(x):
    ...     with tf.GradientTape() as tape:
    ...         loss = tf.reduce_sum(model(x))
    ...     return tape.gradient(loss, model.trainable_weights)
    >>> len(gradients(tf.ones([256, 8])))
    32

    Args:
      step: The function that opens the tape and calls its `gradient`. One that takes no gradient,
        such as a validation step, is chunked and held to the budget too.
      checkpoints: "memory" finds the least product of peak memory and time. "speed" keeps
        matrix products and convolutions, and recomputes only cheap ops. "marked" keeps every
        tensor given to `mark`, and a list of names keeps those of these names.
      memory_budget: The most that the step may take above resting memory on each replica, as
        bytes, a size such as "512MiB", a share of the plain step's peak such as "25%", or "auto"
        for what the device has free at the first trace, less a margin. The step then takes the
        fastest plan that fits.
      chunking: Whether "memory" may compute huge tensors, such as logits, attention scores and the
        sequences between recurrent layers, a chunk at a time.
      swap_memory: Whether the checkpoints of the step's layers, loops and recurrences wait for
        the backward pass in host memory. It does nothing on a CPU or under XLA.

    Raises:
      ValueError: When the step is traced, if it lacks a mark that `checkpoints` names, or cannot
        fit the budget. A refusal says what sets the floor, and how to lower it.
    """
    options = StepOptions.parse(checkpoints, memory_budget, chunking, swap_memory)
    if step is None:
        return functools.partial(_decorated, options=options)
    return _decorated(step, options)


def _decorated(step: Callable[..., Any], options: StepOptions) -> Callable[..., Any]:
    if not callable(step):
        raise TypeError(
            f"step={step!r} is not a function. Options go by keyword, as in "
            '@checkpoint_gradients(checkpoints="speed").'
        )
    if isinstance(step, internals.Function):
        return internals.with_body(step, checkpointed(step.python_function, options, BatchWatch()))
    return checkpointed(step, options, BatchWatch())


def checkpointed(
    step: Callable[..., Any],
    options: StepOptions,
    watch: BatchWatch,
    on_traced: Callable[[tracing.Trace], None] = lambda _: None,
) -> Callable[..., Any]:
    """A plain function that traces `step` into its caller's graph, or into one of its own."""
    name = getattr(step, "__name__", type(step).__name__)
    is_method = next(iter(inspect.signature(step).parameters), None) == "self"
    largest_seen: dict[tuple[int, int], tuple[int, ...]] = {}
    fitter, keeper = fitting.BudgetFitter(options, watch), BudgetKeeper(watch)
    retracing.watch_traces()

    @internals.skip_autograph
    @functools.wraps(step, updated=())
    def checkpointed_step(*args: Any, **kwargs: Any) -> Any:
        if tf.inside_function():
            call = StepCall(name, checkpointed_step, args, kwargs, keeper)
            trace = tracing.current() or fitter.start_trace(call)
            retracing.note_step(tf.compat.v1.get_default_graph())
            trace.offer(options)
            trace.note_inputs((args, kwargs))
            inputs = tracing.symbolic_tensors((args, kwargs))
            _note_largest(watch.first_shapes, largest_seen)
            _note_largest([tensor.shape for tensor in inputs], largest_seen)
            _assume_shapes(trace, inputs, largest_seen)
            if watch.first_shapes:
                trace.note_fit()
            with hooks.installed(), requests.swapping(trace.options.swap_memory):
                result = trace.run(lambda: internals.with_autograph(step)(*args, **kwargs))
            if trace.is_finished:
                on_traced(trace)
                for remark in fitting.remarks(trace):
                    warnings.warn(remark, stacklevel=2)
            return result
        if tf.config.functions_run_eagerly():
            warn_of_eager_run(name, "tf.config.run_functions_eagerly(True)")
            return step(*args, **kwargs)
        if is_method and args:
            # Each instance has its own traces, and may create its own variables in the first.
            return _call_from_eager(compiled.__get__(args[0], type(args[0])), args[1:], kwargs)
        return _call_from_eager(compiled, args, kwargs)

    compiled = tf.function(checkpointed_step)
    return checkpointed_step


def warn_of_eager_run(name: str, cause: str) -> None:
    warnings.warn(
        f'The step "{name}" runs eagerly because of {cause}, so it has no graph to checkpoint and '
        "saves no memory.",
        stacklevel=3,
    )


def _call_from_eager(function: Any, args: Any, kwargs: Any) -> Any:
    replica = tf.distribute.get_replica_context()
    if replica is None or replica.num_replicas_in_sync == 1:
        return function(*args, **kwargs)
    # Replicas can only meet, as an optimizer makes them, if they are traced into one graph.
    return replica.merge_call(
        lambda strategy, args, kwargs: strategy.run(function, args, kwargs), (args, kwargs)
    )


def _note_largest(
    shapes: Sequence[tf.TensorShape], largest_seen: dict[tuple[int, int], tuple[int, ...]]
) -> None:
    for index, shape in enumerate(shapes):
        if shape.rank and shape.is_fully_defined():
            key = index, shape.rank
            largest_seen[key] = tuple(map(max, shape, largest_seen.get(key, shape)))


def _assume_shapes(
    trace: tracing.Trace,
    inputs: Sequence[tf.Tensor],
    largest_seen: dict[tuple[int, int], tuple[int, ...]],
) -> None:
    """Keras traces its first batch as it is, and leaves a dimension unknown once it has varied."""
    for index, tensor in enumerate(inputs):
        key = index, tensor.shape.rank
        if key in largest_seen and not tensor.shape.is_fully_defined():
            dims = zip(tensor.shape, largest_seen[key])
            trace.assume_shape(tensor, tuple(seen if n is None else n for n, seen in dims))
