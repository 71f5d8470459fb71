"""A call of each op whose record gives only its shape, on images `x` of any batch size."""

import tensorflow as tf

from tf_memsave._tf import internals

raw, SEED = tf.raw_ops, [1, 2]
KEY = {
    "key": lambda: tf.zeros([1], tf.uint64),
    "counter": lambda: tf.zeros([2], tf.uint64),
    "alg": lambda: 1,
}


def _called(names, first, **others):
    """`first` makes the op's first input of `x`. Any of `others` may be made by a function."""

    def call(name, x):
        given = {
            k: v(*[x][: v.__code__.co_argcount]) if hasattr(v, "__code__") else v
            for k, v in others.items()
        }
        return getattr(raw, name)(
            **{internals.op_def_of(name).input_arg[0].name: first(x)}, **given
        )

    return {name: lambda x, name=name: call(name, x) for name in names.split()}


def _matrices(x):
    return x[..., 0]


def _ids(x):
    return tf.cast(x[..., :1], tf.int32)


def _table(_):
    return raw.VarHandleOp(dtype=tf.float32, shape=[3, 2])


def _channels():
    return tf.ones([2])


_NORMALISING = {"scale": _channels, "offset": _channels, "mean": _channels, "variance": _channels}
_RESERVES = {f"reserve_space_{n}": _channels for n in (1, 2, 3)}
_ROW = {"indices": [[0]], "updates": lambda x: x[:1]}
WHOLE = {
    **_called("BesselI0e BesselI1e LRN Ndtri Snapshot FakeQuantWithMinMaxArgs", tf.identity),
    **_called("CheckNumerics CheckNumericsV2", tf.identity, message=""),
    **_called("FakeQuantWithMinMaxVars", tf.identity, min=0.0, max=1.0),
    **_called("CumulativeLogsumexp", tf.identity, axis=1),
    **_called("Cholesky LogMatrixDeterminant Lu MatrixDeterminant MatrixInverse", _matrices),
    **_called("MatrixSquareRoot Qr SelfAdjointEigV2 Svd", _matrices),
    **_called("ReverseSequence", tf.identity, seq_lengths=lambda x: _ids(x)[:, 0, 0, 0], seq_dim=1),
    **_called("ResizeBicubic", tf.identity, size=[6, 6]),
    **_called("FusedBatchNormV3", tf.identity, **_NORMALISING),
    **_called("FusedBatchNormGradV3", tf.identity, x=lambda x: x, scale=_channels, **_RESERVES),
    **_called("TensorScatterAdd TensorScatterMax TensorScatterMin", tf.identity, **_ROW),
    **_called("TensorScatterSub TensorScatterUpdate", tf.identity, **_ROW),
    **_called("InplaceAdd InplaceSub InplaceUpdate", tf.identity, i=[0], v=lambda x: x[:1]),
    **_called(
        "TensorStridedSliceUpdate",
        tf.identity,
        begin=[0],
        end=[1],
        strides=[1],
        value=lambda x: x[:1],
    ),
    **_called("ResourceGather ResourceGatherNd", _table, indices=_ids, dtype=tf.float32),
    **_called(
        "Empty RandomStandardNormal RandomUniform TruncatedNormal", tf.shape, dtype=tf.float32
    ),
    **_called("RandomUniformInt", tf.shape, minval=0, maxval=2),
    **_called(
        "StatelessRandomNormal StatelessRandomUniform StatelessTruncatedNormal", tf.shape, seed=SEED
    ),
    **_called("StatelessRandomUniformInt", tf.shape, seed=SEED, minval=0, maxval=2),
    **_called("StatelessRandomUniformIntV2", tf.shape, minval=0, maxval=2, **KEY),
    **_called("StatelessTruncatedNormalV2", tf.shape, **KEY),
    **_called("Multinomial", lambda x: x[:, 0, 0], num_samples=3),
    **_called("StatelessMultinomial", lambda x: x[:, 0, 0], num_samples=3, seed=SEED),
    **_called("RandomShuffle", tf.identity),
    **_called("RandomGamma", tf.shape, alpha=[1.0, 2.0]),
    **_called("RandomPoissonV2", tf.shape, rate=[1.0, 2.0]),
    **_called("StatelessRandomGammaV2", tf.shape, seed=SEED, alpha=1.0),
    **_called("StatelessRandomGammaV3", tf.shape, alpha=1.0, **KEY),
    **_called("StatelessRandomPoisson", tf.shape, seed=SEED, lam=1.0, dtype=tf.int32),
    "Range": lambda x: (
        tf.range(1, 3 * tf.shape(x)[0], 2) if x.shape[0] is None else tf.range(1, 15, 2)
    ),
    "XlaDynamicUpdateSlice": lambda x: internals.dynamic_update_slice(x, x[:1], [0] * 4),
}
