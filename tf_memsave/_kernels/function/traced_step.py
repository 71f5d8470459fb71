"""Connects a user's step function to the engine: traces it, and assigns its variables."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from tf_memsave._kernels.function import compiling
from tf_memsave._kernels.function.program_kernel import ProgramKernel
from tf_memsave._loops import requests
from tf_memsave._loops.engine import make_loop, run_loop
from tf_memsave._loops.kernel import Inputs, Kernel
from tf_memsave._loops.options import LoopOptions
from tf_memsave._loops.sweeps.plain import plain_loop, python_loop
from tf_memsave._loops.sweeps.timeline import Order
from tf_memsave._program import tapes
from tf_memsave._program.program import trace
from tf_memsave._program.pure import PureProgram
from tf_memsave._program.rehearsal import remembered
from tf_memsave._schedule import costs
from tf_memsave._tf import export, internals, ordering, placement
from tf_memsave._tf.aliases import Index, Tensors


class TracedStep:
    """`fn(carry, x) -> (carry, y)` over flat lists.

    It is traced at every call of the loop, so it sees Python values as they are now. `rehearsed`
    is an owner and a transcript of one eager run: if the owner has an earlier trace with an equal
    transcript, that one is used. Equal traces share one kernel.
    """

    def __init__(
        self,
        fn: Callable[[Tensors, Tensors], tuple[Tensors, Tensors]],
        carry: Tensors,
        x_specs: list[tf.TensorSpec],
        name: str,
        rehearsed: tuple[Any, Hashable] | None = None,
    ) -> None:
        @tf.autograph.experimental.do_not_convert
        def flat_fn(args: Tensors) -> Tensors:
            new_carry, y = fn(args[: len(carry)], args[len(carry) :])
            return [*new_carry, *y]

        self._fn, self._carry, self.name = fn, carry, name
        specs = [tf.TensorSpec(x.shape, x.dtype) for x in carry] + x_specs
        make = functools.partial(trace, flat_fn, specs, name)
        with tapes.watching() as use:
            if rehearsed is None:
                self._program = make()
            else:
                self._program = remembered(rehearsed[0], (rehearsed[1], *specs), make)
        self._pauses_tape = use.pauses_outer_tape
        pure = self._program.pure
        self.kernel = _kernel_for(_Computation(pure.signature, len(carry), pure))

    def captured(self) -> Tensors:
        return self._program.read_captured()

    def inputs(self, xs: Tensors) -> Inputs:
        inputs = Inputs(self.captured(), [*self._carry, *self._program.read_state()], xs)
        if not self._orders_prints():
            return inputs
        turn = ordering.turn_among_effects([])
        return inputs._replace(
            state=[ordering.behind(turn, x) for x in inputs.state],
            xs=xs if inputs.state else [ordering.behind(turn, x) for x in xs],
        )

    def finish(self, state: Tensors, ys: Tensors) -> tuple[Tensors, Tensors]:
        """Assigns what the steps wrote, and adds their losses. Returns the last carry and `ys`."""
        if self._orders_prints():
            ordering.turn_among_effects((state or ys)[:1])
        self._program.write_state(state[len(self._carry) :])
        count = len(ys) - len(self._program.loss_specs)
        self._program.add_losses([tf.reduce_sum(losses, axis=0) for losses in ys[count:]])
        return state[: len(self._carry)], ys[:count]

    def _orders_prints(self) -> bool:
        """A step builds its sweeps last, so `tf.function` cannot tell where their prints belong."""
        return self._program.prints and requests.can_wait(self._carry)

    def scan(
        self,
        xs: Tensors,
        steps: Index,
        order: Order,
        options: LoopOptions,
        unroll: bool,
        compiles: bool = True,
        kernel: Kernel | None = None,
        is_layer: bool = False,
    ) -> tuple[Tensors, Tensors]:
        """`kernel` does what `self.kernel` does, where the caller knows a faster way."""
        is_plain = self.forgoes_checkpoints(unroll)
        if is_plain and (unroll or tf.executing_eagerly()) and steps:
            return python_loop(self._fn, order, steps, self._carry, xs)
        if kernel is None:
            kernel = compiling.fastest(self.kernel, self.name, steps) if compiles else self.kernel
        loop = make_loop(kernel, order, options, unroll, is_layer)
        if (is_plain and not tf.executing_eagerly()) or export.is_exporting():
            # A SavedModel cannot hold our gradient, and should not need XLA to serve.
            return self.finish(*plain_loop(loop, steps, self.inputs(xs), first_run=True))
        return self.finish(*run_loop(loop, self.inputs(xs), steps, options, self.name))

    def forgoes_checkpoints(self, unroll: bool = False) -> bool:
        """Whether only a plain loop gives the right gradient. If so, it warns."""
        if self._program.reads_mutable_table:
            cause = "reads a lookup table that may change before the backward pass"
            remedy = "Look the values up before the loop, or use a StaticHashTable"
        elif self._pauses_tape and (unroll or tf.executing_eagerly()):
            # The engine has one gradient for all tapes. A graph's plain loop ignores a pause too.
            cause = "calls stop_recording on a tape around the loop"
            remedy = "Use tf.stop_gradient instead"
        else:
            return False
        placement.warn_once(
            f"{self.name} {cause}, so the loop runs without checkpoints and saves no memory. "
            f"{remedy}."
        )
        return True


def converted(fn: Callable[..., Any]) -> Callable[..., Any]:
    """The user's `fn` under AutoGraph, which leaves our own code around it alone."""
    return internals.with_autograph(fn, always=True)


def step_specs(xs: Tensors, order: Order) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(order.without_time(x.shape.as_list()), x.dtype) for x in xs]


def checked_carry(new: Any, old: Any, name: str) -> Tensors:
    """Flattens the nest `new`, after checking that it can take the place of `old`."""
    try:
        tf.nest.assert_same_structure(old, new, check_types=False)
    except (TypeError, ValueError):
        before, after = (tf.nest.map_structure(lambda _: ".", nest) for nest in (old, new))
        raise ValueError(
            f"{name} took a carry of the structure {before} and returned {after}. "
            "Return the same structure."
        ) from None
    flat = []
    for (path, before), after in zip(internals.with_paths(old), tf.nest.flatten(new)):
        if before is None and after is None:
            continue
        where = "the carry" + "".join(f"[{key!r}]" for key in path)
        if before is None or after is None:
            raise ValueError(f"{name} turned {where} from {before} to {after}. Keep it a tensor.")
        after = tf.convert_to_tensor(after, dtype_hint=before.dtype)
        if after.dtype != before.dtype:
            raise TypeError(
                f"{name} changed the dtype of {where} from {before.dtype.name} to "
                f"{after.dtype.name}. Cast it back, or start it as {after.dtype.name}."
            )
        if not after.shape.is_compatible_with(before.shape):
            raise ValueError(
                f"{name} changed the shape of {where} from {before.shape} to {after.shape}. "
                "Start it with its final shape, or collect what grows as an output."
            )
        is_proven = after.shape.is_subtype_of(before.shape)
        flat.append(after if is_proven else tf.ensure_shape(after, before.shape))
    return flat


@dataclasses.dataclass(frozen=True)
class _Computation:
    signature: Hashable
    carry_count: int
    program: PureProgram = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=costs.KERNELS_KEPT)
def _kernel_for(computation: _Computation) -> ProgramKernel:
    return ProgramKernel(computation.program, computation.carry_count)
