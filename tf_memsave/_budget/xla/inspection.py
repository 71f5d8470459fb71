"""XLA's own figures for `inspect`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_memsave._budget.xla import fitting
from tf_memsave._budget.xla.trial import StepCall
from tf_memsave._compiler.options import StepOptions
from tf_memsave._tf import internals
from tf_memsave._trace import tracing


@dataclasses.dataclass(frozen=True)
class CompiledStep:
    """The traces without and with checkpoints, each with its `compiled_peak`.

    Attributes:
      fit: How the budget fared, if there is one.
    """

    before: tracing.Trace
    after: tracing.Trace
    fit: fitting.Fit | None


def asks_for_xla(step: Callable[..., Any]) -> bool:
    """Whether `step` is a jit-compiled function, or a method of a model that `fit` compiles."""
    if isinstance(step, internals.Function) and internals.asks_for_xla(step):
        return True
    owner = getattr(getattr(step, "unconverted", step), "__self__", None)
    return getattr(owner, "jit_compile", None) is True


def compile_step(
    name: str,
    step: Callable[..., Any],
    arguments: Any,
    options: StepOptions,
    keeper: tracing.Keeper,
) -> CompiledStep:
    """Raises `NoAnswerError` if the compiler cannot be asked."""
    found = []

    @internals.skip_autograph
    def ask(args: Any, kwargs: Any) -> None:
        call = StepCall(name, internals.with_autograph(step), args, kwargs, keeper)
        fitting.check_that_xla_can_be_asked()
        plain = call.plain_trial()
        fit = fitting.fit(call, options, plain=plain) if options.budget else None
        trial = fit.trial if fit else call.trial(options)
        plain.compile()
        trial.compile()
        found.append(CompiledStep(plain.trace, trial.trace, fit))

    tf.function(ask, jit_compile=True).get_concrete_function(*arguments)
    return found[-1]
