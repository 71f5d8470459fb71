"""Looks at the batches of `fit` from Python, for a trace that cannot see their size."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_memsave._analysis.shapes import InputShapes

ShapeCheck = Callable[[InputShapes], None]


class BatchWatch:
    """Hands each batch's shapes to the check that the latest trace with unknown ones has left.

    Attributes:
      ask_xla: While a step is traced, what checks a batch with the compiler, if that can be asked.
        It returns False if it gets no answer.
      first_shapes: Those of the tensors in the first batch, once it has been seen.
    """

    def __init__(self) -> None:
        self.ask_xla: Callable[[InputShapes], bool] | None = None
        self.first_shapes: list[tf.TensorShape] = []
        self._inputs: Sequence[tf.Tensor] = ()
        self._is_calling = False
        self._keys: list[int] = []
        self._check: ShapeCheck | None = None

    def note_inputs(self, inputs: Sequence[tf.Tensor]) -> None:
        self._inputs = inputs if self._is_calling else ()

    def accepts(self, inputs: Sequence[tf.Tensor], check: ShapeCheck) -> bool:
        """If it sees all of `inputs`, `check` will get their shapes in each batch, by `id`."""
        keys = [*map(id, self._inputs)]
        if not {*map(id, inputs)}.issubset(keys):
            return False
        self._keys, self._check = keys, check
        return True

    def wrap(
        self, model: keras.Model, name: str, make: Callable[..., Any], has_budget: bool
    ) -> Callable[..., Any]:
        """`make` sets the model's attribute `name`, such as "train_function"."""

        @functools.wraps(make)
        def make_function(*args: Any, **kwargs: Any) -> Any:
            before = getattr(model, name)
            result = make(*args, **kwargs)
            made, count = getattr(model, name), model.steps_per_execution
            if made is not before and not model.run_eagerly:
                self.first_shapes = []
                checks_each = has_budget and model.jit_compile and count == 1
                call = self._check_each if checks_each else functools.partial(self._peek, count)
                setattr(model, name, functools.partial(call, made))
            return result

        make_function.unconverted = make  # type: ignore[attr-defined]
        return make_function

    def _peek(self, count: int, function: Callable[..., Any], iterator: Iterator[Any]) -> Any:
        """Keras may trace for the iterator's spec, in which a short last batch hides the size."""
        if self.first_shapes or not isinstance(iterator, tf.data.Iterator) or tf.inside_function():
            return function(iterator)
        spec, variant = iterator.element_spec, tf.data.experimental
        is_dense = all(isinstance(leaf, tf.TensorSpec) for leaf in tf.nest.flatten(spec))
        if not (is_dense and (batches := list(itertools.islice(iterator, count)))):
            return function(iterator)
        self.first_shapes = [leaf.shape for leaf in tf.nest.flatten(batches[0])]
        # With the same spec, the batches that were taken out share the trace of all later ones.
        parts = map(variant.to_variant, map(tf.data.Dataset.from_tensors, batches))
        datasets = [variant.from_variant(part, spec) for part in parts]
        return function(iter(functools.reduce(tf.data.Dataset.concatenate, datasets)))

    def _check_each(self, function: Callable[..., Any], iterator: Iterator[Any]) -> Any:
        if isinstance(iterator, tf.distribute.DistributedIterator) or tf.inside_function():
            return function(iterator)
        batch = next(iter(iterator))
        self._look_at(batch)  # First, in case it runs out of memory.
        check, self._is_calling = self._check, True
        try:
            logs = function(iter([batch]))
        finally:
            self._inputs, self._is_calling = (), False
        if self._check is not check:
            self._look_at(batch)
        return logs

    def _look_at(self, batch: Any) -> None:
        leaves = [leaf for leaf in tf.nest.flatten(batch) if hasattr(leaf, "shape")]
        if self._check is not None and len(leaves) == len(self._keys):
            self._check({key: tuple(leaf.shape) for key, leaf in zip(self._keys, leaves)})
