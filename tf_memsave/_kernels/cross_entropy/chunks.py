"""Softmax cross-entropy of `hidden @ kernel + bias` and its gradients, some rows at a time."""

from typing import Any, NamedTuple

import tensorflow as tf

from tf_memsave import _target
from tf_memsave._loops import requests
from tf_memsave._loops.sweeps.chunks import Positions, chunk_count, over_chunks
from tf_memsave._loops.sweeps.stores import set_slice
from tf_memsave._schedule.allocation import Allowance, Request
from tf_memsave._tf import export, internals, placement
from tf_memsave._tf.aliases import Gradients, Index, Tensors
from tf_memsave._tf.gradients import with_gradient
from tf_memsave._tf.hooks import own_work
from tf_memsave._tf.ordering import zeros_after
from tf_memsave._tf.shapes import dimensions, known, maximum, minimum


class Factors(NamedTuple):
    """The factors of the logits, or the gradients of those factors."""

    hidden: tf.Tensor  # [rows, width], in the dtype of the matrix products.
    kernel: tf.Tensor  # [width, classes]
    bias: tf.Tensor  # [classes]


def loss_dtype(compute_dtype: tf.DType) -> tf.DType:
    return tf.float64 if compute_dtype == tf.float64 else tf.float32


def weighted_sum(
    projection: Factors, labels: tf.Tensor, weights: tf.Tensor, chunk_size: int | None
) -> tf.Tensor:
    """The sum of each row's loss times its weight. A negative label skips its row."""
    if _needs_plain_ops([weights, *projection]):
        return tf.reduce_sum(_plain_losses(projection, labels) * weights)
    # A graph prunes the gradients if nothing asks for them. Eager code has to look for a tape.
    if tf.executing_eagerly() and not internals.is_any_tape_active():
        return tf.reduce_sum(_sweep(projection, labels, None, chunk_size)[0] * weights)

    # tf.recompute_grad would compute the logits twice. The gradient of a scalar is known up to a
    # factor in the forward pass, so it is taken there.
    losses, gradients = _run(projection, labels, weights, chunk_size)
    sources = [weights, *projection]

    def backward(upstream: Gradients, _: list[bool]) -> Gradients:
        found = _first_order_only([losses, *gradients], sources)
        return [tf.cast(upstream[0] * g, source.dtype) for g, source in zip(found, sources)]

    with internals.stop_recording():
        total = tf.reduce_sum(losses * weights)
    return with_gradient([total], sources, backward)[0]


def row_losses(projection: Factors, labels: tf.Tensor, chunk_size: int | None) -> tf.Tensor:
    """Each row's loss. Only the backward pass knows the rows' weights, so it sweeps again."""
    if _needs_plain_ops([*projection]):
        return _plain_losses(projection, labels)

    def backward(upstream: Gradients, _: list[bool]) -> Gradients:
        weights = tf.convert_to_tensor(upstream[0])
        gradients = _run(projection, labels, weights, chunk_size)[1]
        gradients = _first_order_only(gradients, [weights, *projection])
        return [tf.cast(gradient, factor.dtype) for gradient, factor in zip(gradients, projection)]

    return with_gradient([_run(projection, labels, None, chunk_size)[0]], projection, backward)[0]


def _needs_plain_ops(sources: list[tf.Tensor]) -> bool:
    """Forward mode cannot use our gradient, and a SavedModel cannot hold it."""
    return internals.has_tangents(sources) or export.is_exporting()


def _plain_losses(projection: Factors, labels: tf.Tensor) -> tf.Tensor:
    hidden, kernel, bias = (tf.cast(factor, projection.hidden.dtype) for factor in projection)
    used = labels >= 0
    chunk = Factors(tf.where(used[:, None], hidden, 0), kernel, bias)
    return tf.where(used, _Softmax(chunk, tf.maximum(labels, 0)).losses, 0)


def _first_order_only(gradients: list[tf.Tensor], sources: list[tf.Tensor]) -> list[tf.Tensor]:
    """Returns `gradients`, which raise if differentiated instead of passing for constants."""

    def refuse(*_: Any) -> Gradients:
        raise NotImplementedError(
            "linear_cross_entropy has no second derivative, which forward mode from outside a "
            "tf.function also needs. Compute the logits "
            "and use keras.losses.SparseCategoricalCrossentropy."
        )

    return with_gradient(gradients, sources, refuse)


def _run(
    projection: Factors, labels: tf.Tensor, weights: tf.Tensor | None, chunk_size: int | None
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """`_sweep`, or its stand-in if a step wants to choose the size of the chunks."""
    with own_work(), internals.stop_recording():
        if requests.can_wait((projection, labels, weights)):
            return LossStandIn(projection, labels, weights, chunk_size).results
        return _sweep(projection, labels, weights, chunk_size)


class LossStandIn(requests.StandIn):
    """The sweep of the loss. The setting of its allowance is the number of rows in a chunk."""

    def __init__(
        self, projection: Factors, labels: tf.Tensor, weights: Any, chunk_size: int | None
    ) -> None:
        self._chunk_size, dtype = chunk_size, loss_dtype(projection.hidden.dtype)
        gradients = [] if weights is None else [tf.TensorSpec(f.shape, dtype) for f in projection]
        specs = tf.TensorSpec(labels.shape, dtype), gradients
        request = _request(projection.kernel.shape, labels.shape[0], dtype, chunk_size)
        super().__init__(request, (projection, labels, weights), specs)

    def _sweep(self, allowance: Allowance) -> Any:
        projection, labels, weights = self.arguments
        return _sweep(projection, labels, weights, allowance.setting or self._chunk_size)


def _request(
    kernel: tf.TensorShape, rows: int | None, dtype: tf.DType, chunk_size: int | None
) -> Request:
    name = "linear_cross_entropy"
    if not kernel.is_fully_defined():
        return Request(name)
    (width, classes), device = kernel, _target.device()
    size = chunk_size or _default_chunk_size(width, classes)
    size = max(min(size, rows or size), 1)

    def allowance(setting: int | None) -> Allowance:
        # A chunk holds its logits, their gradient, and its term of the kernel's gradient.
        working = (2 * (setting or size) + width) * classes * dtype.size
        chunks = (rows or size) / (setting or size)
        return Allowance(0, working, device.moving(chunks * width * classes * dtype.size), setting)

    smaller = [] if chunk_size else [size >> halvings for halvings in range(1, 5)]
    choices = tuple(map(allowance, [None, *filter(None, smaller)]))
    one_pass = (rows or size) * classes * (device.moving(dtype.size) + device.multiplying(width))
    return Request(name, choices, pass_cost=one_pass)


def _sweep(
    projection: Factors, labels: tf.Tensor, weights: tf.Tensor | None, chunk_size: int | None
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Returns each row's loss and, given `weights`, the gradients of their weighted sum."""
    # A tape that followed the loop would keep every chunk's logits.
    hidden, kernel, bias = (
        tf.cast(tf.stop_gradient(factor), projection.hidden.dtype) for factor in projection
    )
    dtype = loss_dtype(hidden.dtype)
    [rows], (width, classes) = dimensions(labels), dimensions(kernel)
    size = _evened(maximum(rows, 1), chunk_size or _default_chunk_size(width, classes))
    hidden = tf.ensure_shape(hidden, [known(rows), known(width)])
    weights = None if weights is None else tf.stop_gradient(weights)

    def add_chunk(positions: Positions, carry: tuple[tf.Tensor, Tensors]) -> Any:
        (losses, sums), start, own = carry, positions.start, positions.size
        targets = tf.slice(labels, [start], [own])
        used = targets >= 0
        vectors = tf.where(used[:, None], tf.slice(hidden, [start, 0], [own, width]), 0)
        softmax = _Softmax(Factors(vectors, kernel, bias), tf.maximum(targets, 0))
        if weights is not None:
            terms = softmax.gradients(tf.where(used, tf.slice(weights, [start], [own]), 0))
            by_hidden = set_slice(sums[0], 0, start, terms.hidden)
            sums = [by_hidden, sums[1] + terms.kernel, sums[2] + terms.bias]
        return set_slice(losses, 0, start, tf.where(used, softmax.losses, 0)), sums

    summed = () if weights is None else (hidden, kernel, bias)
    sums = [zeros_after(hidden, dimensions(x), dtype) for x in summed]
    results = over_chunks(rows, size, add_chunk, (tf.zeros_like(labels, dtype), sums))
    # A persistent tape around a tf.function would differentiate the loop from its results.
    return tf.nest.map_structure(tf.stop_gradient, results)


class _Softmax:
    """The losses of one chunk, and what its gradients share with them."""

    def __init__(self, chunk: Factors, labels: tf.Tensor) -> None:
        logits = tf.nn.bias_add(tf.matmul(chunk.hidden, chunk.kernel), chunk.bias)
        logits = tf.cast(logits, loss_dtype(logits.dtype))
        self._chunk = chunk
        self._targets = tf.stack([tf.range(tf.size(labels)), labels], axis=1)
        target_logits = tf.gather_nd(logits, self._targets)
        with tf.control_dependencies([target_logits]):  # The last reader may work in place.
            largest = tf.reduce_max(logits, axis=1)
        self._odds = tf.exp(logits - largest[:, None])
        self._totals = tf.reduce_sum(self._odds, axis=1)
        self.losses = tf.math.log(self._totals) - (target_logits - largest)

    def gradients(self, weights: tf.Tensor) -> Factors:
        hidden, kernel, _ = self._chunk
        scale = _float16_scale(self._chunk, weights) if hidden.dtype == tf.float16 else None
        if scale is not None:
            weights *= scale
        by_logit = self._odds * (weights / self._totals)[:, None]
        if placement.scatters_on_host():
            targets = tf.one_hot(self._targets[:, 1], tf.shape(by_logit)[1], dtype=weights.dtype)
            by_logit -= targets * weights[:, None]
        else:
            by_logit = tf.tensor_scatter_nd_sub(by_logit, self._targets, weights)
        narrow = tf.cast(by_logit, hidden.dtype)
        gradients = [
            tf.cast(tf.matmul(narrow, kernel, transpose_b=True), weights.dtype),
            tf.cast(tf.matmul(hidden, narrow, transpose_a=True), weights.dtype),
            tf.reduce_sum(by_logit, axis=0),
        ]
        return Factors(*(gradients if scale is None else [g / scale for g in gradients]))


def _float16_scale(chunk: Factors, weights: tf.Tensor) -> tf.Tensor:
    """The largest safe loss scale. The optimizer's own comes too late for a forward pass."""

    def largest(values: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.reduce_max(tf.abs(values)), weights.dtype)

    growth = tf.maximum(largest(chunk.hidden), 1) * tf.reduce_sum(tf.abs(weights))
    bound = tf.maximum(growth, 2 * largest(chunk.kernel) * largest(weights))
    return 2.0**15 / tf.maximum(bound, 1e-20)


def _default_chunk_size(width: Index, classes: Index) -> Index:
    # Every chunk adds to the whole kernel gradient, which would outweigh the work on a few rows.
    fewest_rows = minimum(maximum(width, 128), 1024)
    return maximum(_target.device().logits_per_chunk // maximum(classes, 1), fewest_rows)


def _evened(rows: Index, most: Index) -> Index:
    """The smallest size that needs no more chunks than the size `most` does."""
    return chunk_count(rows, chunk_count(rows, most))
