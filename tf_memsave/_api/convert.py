"""`convert`: checkpoints a Keras model in `fit`, `evaluate` and `predict`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf

from tf_memsave._api.decorator import checkpointed, warn_of_eager_run
from tf_memsave._budget.batch_watch import BatchWatch
from tf_memsave._checks import is_keras_2_layer, require_tensorflow_backend
from tf_memsave._compiler.options import StepOptions
from tf_memsave._schedule.budget import Budget, BudgetLike
from tf_memsave._tf import export, internals, placement
from tf_memsave._trace import tracing

Model = TypeVar("Model", bound=keras.Model)


def convert(
    model: Model,
    *,
    checkpoints: str | Sequence[str] = "memory",
    memory_budget: BudgetLike | None = None,
    chunking: bool = True,
    swap_memory: bool = False,
) -> Model:
    """Puts `checkpoint_gradients` on the steps of `model`, and returns the same model.

    These are `train_step`, `test_step` and `predict_step`. Nothing else changes: not the layers,
    the weights or the optimizer, and not what is saved or exported, so a loaded model is the stock
    one again. Call it before or after `compile`. A second call replaces the options of the first.

    >>> model = keras.Sequential([keras.layers.Dense(8, "tanh") for _ in range(16)])
    >>> ms.convert(model).compile("sgd", "mse")
    >>> history = model.fit(np.ones((256, 8)), np.ones((256, 8)), batch_size=256, verbose=0)

    Args:
      model: A Sequential, functional or subclassed model, of Keras 3 or of `tf_keras`.
      checkpoints: As for `checkpoint_gradients`.
      memory_budget: As for `checkpoint_gradients`: bytes, "512MiB", "25%" or "auto".
      chunking: As for `checkpoint_gradients`.
      swap_memory: As for `checkpoint_gradients`. A later `compile` then does not choose XLA.
    """
    if isinstance(model, keras.Model):
        require_tensorflow_backend()
    elif not (is_keras_2_layer(model) and hasattr(model, "train_step")):
        raise TypeError(
            f"model={model!r} is not a keras.Model. For a layer use tf_memsave.layers.Recompute, "
            "and for a function tf_memsave.checkpoint_gradients."
        )
    options = StepOptions.parse(checkpoints, memory_budget, chunking, swap_memory)
    conversion = _Conversion(model, options)
    supports_jit = getattr(model.train_step, "supported_jit", getattr(model, "supports_jit", None))
    watches = {"train_function": BatchWatch(), "test_function": BatchWatch()}
    model.train_step = conversion.training_step(watches["train_function"])
    model.train_step.supported_jit = supports_jit
    if supports_jit:
        # On a GPU, fit would compile the whole step with XLA, which cannot swap.
        model.supports_jit = not (options.swap_memory and placement.has_gpu())
    model.test_step = conversion.inference_step(model.test_step, watches["test_function"])
    model.predict_step = conversion.inference_step(model.predict_step, BatchWatch())
    for name, watch in watches.items() if isinstance(model, keras.Model) else ():
        make = _unconverted(getattr(model, f"make_{name}"))
        setattr(model, f"make_{name}", watch.wrap(model, name, make, options.budget is not None))
    for name in ("evaluate", "test_on_batch", "predict", "predict_on_batch"):
        setattr(model, name, conversion.inferring(getattr(model, name)))
    # They may hold traces of the old steps.
    model.train_function = model.test_function = model.predict_function = None
    return model


def _unconverted(method: Callable[..., Any]) -> Callable[..., Any]:
    return getattr(method, "unconverted", method)


class _Conversion:
    """Makes a model's steps. The others follow what a share or "auto" came to in training."""

    def __init__(self, model: keras.Model, options: StepOptions) -> None:
        self._model, self._options = model, options
        self._training_bytes: int | None = None
        self._inferring_calls: list[object] = []

    def training_step(self, watch: BatchWatch) -> Callable[..., Any]:
        model, options = self._model, self._options
        plain_step = _unconverted(model.train_step)
        checkpointed_step = checkpointed(plain_step, options, watch, self._note_budget)

        @internals.skip_autograph
        @functools.wraps(plain_step, updated=())
        def train_step(*args: Any, **kwargs: Any) -> Any:
            if model.run_eagerly and not tf.inside_function():
                warn_of_eager_run("train_step", "run_eagerly=True")
                return plain_step(*args, **kwargs)
            if model.built and not model.trainable_weights:
                return plain_step(*args, **kwargs)
            watch.note_inputs(tracing.symbolic_tensors((args, kwargs)))
            return checkpointed_step(*args, **kwargs)

        train_step.unconverted = plain_step
        return train_step

    def inferring(self, method: Callable[..., Any]) -> Callable[..., Any]:
        plain_method = _unconverted(method)

        @functools.wraps(plain_method, updated=())
        def own_method(*args: Any, **kwargs: Any) -> Any:
            self._inferring_calls.append(method)
            try:
                return plain_method(*args, **kwargs)
            finally:
                self._inferring_calls.pop()

        own_method.unconverted = plain_method  # type: ignore[attr-defined]
        return own_method

    def inference_step(self, step: Callable[..., Any], watch: BatchWatch) -> Callable[..., Any]:
        """Any other caller than Keras or `inspect` may mean to export or differentiate it."""
        plain_step = _unconverted(step)

        @functools.cache
        def checkpointed_step(budget: Budget | None) -> Callable[..., Any]:
            options = dataclasses.replace(self._options, budget=budget, is_implied=True)
            return checkpointed(plain_step, options, watch)

        @internals.skip_autograph
        @functools.wraps(plain_step, updated=())
        def own_step(*args: Any, **kwargs: Any) -> Any:
            is_asked = (self._inferring_calls and tf.inside_function()) or tracing.current()
            if not is_asked or export.is_exporting() or internals.is_any_tape_active():
                return internals.with_autograph(plain_step)(*args, **kwargs)
            watch.note_inputs(tracing.symbolic_tensors((args, kwargs)))
            return checkpointed_step(self._inference_budget())(*args, **kwargs)

        own_step.unconverted = plain_step
        return own_step

    def _note_budget(self, trace: tracing.Trace) -> None:
        before = self._inference_budget()
        self._training_bytes = max(self._training_bytes or 0, trace.budget_bytes or 0) or None
        if before is None and self._inference_budget() is not None:
            self._model.test_function = self._model.predict_function = None

    def _inference_budget(self) -> Budget | None:
        """It is never refused, which would end a job after its first epoch."""
        budget = self._options.budget
        size = None if budget is None else budget.size or self._training_bytes
        return Budget(budget.given, size, is_refusable=False) if budget and size else None
