"""Every split that a rule offers gives the values of the whole op."""

import itertools

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from tests.ops.whole_ops import WHOLE
from tf_memsave._analysis.inference import Inference
from tf_memsave._analysis.lengths import Lengths
from tf_memsave._analysis.shapes import Shapes
from tf_memsave._loops.sweeps.chunks import Positions
from tf_memsave._ops import extents, table
from tf_memsave._ops.axes import Cut
from tf_memsave._rewrite.chunks.body import ChunkBody, ChunkSetting
from tf_memsave._schedule.steps.dataflow import Node
from tf_memsave._tf import internals
from tf_memsave._tiling.graph import StepGraph
from tf_memsave._tiling.margins import Margins
from tf_memsave._tiling.regions import ChunkedRegion
from tf_memsave._tiling.sweeps import ChunkSweep

raw, nn, SEED = tf.raw_ops, tf.nn, (1, 2)
CUBE, IMAGES, VOLUMES = (3, 3, 3), (3, 4, 4, 4), (3, 2, 2, 2, 2)


def ids(x, count=3):
    return tf.cast(tf.abs(x) * 100, tf.int32) % count


def like(x):
    return tf.shape(x)


def noise(x, dtype=tf.float32):
    return tf.cast(tf.random.stateless_uniform(like(x), SEED, dtype=dtype), tf.float32)


# The types of op that must be split, forward or backward; the function; the shapes of its inputs.
CASES = [
    ("Mul Sum Reshape", lambda a, b: a * b, CUBE, (3, 1, 3)),
    ("AddV2 Sum", lambda a, b: a + b, (3, 3), CUBE),
    ("Sub Sum", lambda a, b: a - b, (3, 1), (1, 3)),
    ("SelectV2", lambda a, b: tf.where(b > 0, a, 0.0), CUBE, (3, 1)),
    ("Select", lambda a, b: raw.Select(condition=b > 0, x=a, y=2 * a), CUBE, (3,)),
    ("BiasAdd BiasAddGrad", nn.bias_add, CUBE, (3,)),
    ("BiasAdd BiasAddGrad", lambda a, b: nn.bias_add(a, b, "NCHW"), (3, 3, 3, 3), (3,)),
    ("Sum Tile", tf.reduce_sum, CUBE),
    ("Mean", lambda a: tf.reduce_mean(a, [0, -1]), CUBE),
    ("Mean", lambda a: tf.reduce_mean(a, 1, keepdims=True), (3, 3, 1)),
    ("Max Min", lambda a: tf.reduce_max(a, 1) + tf.reduce_min(a, -1), CUBE),
    ("Prod", lambda a: tf.stop_gradient(tf.reduce_prod(a, 0)), CUBE),
    ("All Any", lambda a: tf.reduce_all(a > -1, 0) & tf.reduce_any(a > 1, 2), CUBE),
    ("ArgMax ArgMin", lambda a: tf.argmax(a, 1) + tf.argmin(a, -1), CUBE),
    ("Softmax LogSoftmax", lambda a: nn.softmax(a) + nn.log_softmax(a), CUBE),
    (
        "SoftmaxCrossEntropyWithLogits",
        lambda a, b: raw.SoftmaxCrossEntropyWithLogits(features=a, labels=b)[0],
        *[(3, 3)] * 2,
    ),
    (
        "SparseSoftmaxCrossEntropyWithLogits",
        lambda a, b: nn.sparse_softmax_cross_entropy_with_logits(ids(b), a),
        *(CUBE, (3, 3)),
    ),
    ("InTopKV2", lambda a, b: tf.math.in_top_k(ids(b), a, 2), (3, 3), (3,)),
    ("TopKV2", lambda a: tf.stop_gradient(tf.math.top_k(a, 3).values), CUBE),
    ("MatMul", tf.matmul, (3, 3), (3, 3)),
    ("MatMul", lambda a, b: tf.matmul(a, b, True, True), (3, 3), (1, 3)),
    ("BatchMatMul", lambda a, b: raw.BatchMatMul(x=a, y=b, adj_x=True), CUBE, CUBE),
    ("BatchMatMulV2", lambda a, b: tf.matmul(a, b, adjoint_b=True), (3, 1, 3, 3), CUBE),
    (
        "BatchMatMulV2 Transpose",
        lambda a, b: tf.transpose(tf.matmul(a, b, adjoint_b=True), [0, 1, 3, 2]),
        *((3, 1, 3, 3), CUBE),
    ),
    ("BatchMatMulV3", lambda a, b: raw.BatchMatMulV3(x=a, y=b, Tout=a.dtype), CUBE, (3, 3)),
    ("Einsum", lambda a, b: tf.einsum("abc,cbd->dab", a, b), CUBE, CUBE),
    ("Einsum", lambda a, b: tf.einsum("a...b,...bc->c...", a, b), (3, 3, 1, 3), CUBE),
    ("Mul", lambda a: tf.stop_gradient(tf.einsum("aab->ab", a * a)), CUBE),
    ("UnsortedSegmentSum", lambda a, b: tf.math.unsorted_segment_sum(a, ids(b), 3), CUBE, (3, 3)),
    (
        "UnsortedSegmentSum",
        lambda a, b: tf.math.unsorted_segment_sum(a, ids(b, 5) - 1, 4),
        *(CUBE, (3, 3)),
    ),
    ("Cumsum Cumprod", lambda a: tf.stop_gradient(tf.cumsum(a, 1) + tf.math.cumprod(a, -1)), CUBE),
    ("Fill Cumsum", lambda a: tf.cumsum(tf.fill(like(a), 2), -2), CUBE),
    ("Cumsum", lambda a: tf.cumsum(tf.fill(like(a), 2), 0, exclusive=True), CUBE),
    ("Cumsum", lambda a: tf.cumsum(tf.fill(like(a), 2), 0, reverse=True), CUBE),
    (
        "MatrixBandPart",
        lambda a: tf.linalg.band_part(a, -1, 0) + tf.linalg.band_part(a, 0, 1),
        CUBE,
    ),
    ("Reshape", lambda a: tf.reshape(a, [-1, like(a)[2]]), CUBE),
    ("Reshape", lambda a: tf.reshape(a, [like(a)[0], 2, -1]), (3, 4, 3)),
    ("Reshape", lambda a: tf.reshape(a, [like(a)[0], 6, -1]), (3, 4, 6)),
    ("ExpandDims Squeeze", lambda a: tf.squeeze(tf.expand_dims(a, -2), 2), CUBE),
    ("Transpose", lambda a: tf.transpose(a, [2, 0, 1]), CUBE),
    ("EnsureShape", lambda a: raw.EnsureShape(input=a, shape=[None, None, 3]), CUBE),
    ("Bitcast", lambda a: tf.bitcast(a, tf.int32), CUBE),
    ("BroadcastTo", lambda a, b: tf.broadcast_to(a, like(b)), (3, 1), CUBE),
    ("Tile", lambda a: tf.tile(a, [2, 3, 1]), (3, 1, 3)),
    ("ConcatV2 Slice", lambda a, b: tf.concat([a, b], -1), CUBE, CUBE),
    ("Split SplitV", lambda a: tf.split(a, 3, 2)[1] + tf.split(a, [1, 2], -1)[1], CUBE),
    ("Pack Unpack", lambda a, b: tf.stack([a, b, a], -2), (3, 3), (3, 3)),
    ("ReverseV2 Roll", lambda a: tf.reverse(a, [1]) + tf.roll(a, 1, -1), CUBE),
    ("Pad Slice", lambda a: tf.pad(a, [[0, 0], [0, 0], [1, 2]]), CUBE),
    ("PadV2", lambda a: tf.pad(a, [[0, 0], [0, 0], [1, 0]], constant_values=2.0), CUBE),
    ("MirrorPad", lambda a: tf.pad(a, [[0, 0], [0, 0], [1, 1]], "REFLECT"), CUBE),
    ("Slice", lambda a: tf.slice(a, [0, 0, 1], [-1, 2, -1]), CUBE),
    ("StridedSlice StridedSliceGrad", lambda a: a[..., None, 1:], CUBE),
    ("StridedSlice StridedSliceGrad", lambda a: a[:, :-1] * a[:, 1:] + a[:, ::-2], CUBE),
    ("StridedSlice StridedSliceGrad", lambda a: a[None, 0:2, ..., :-1], CUBE),
    ("StridedSlice StridedSliceGrad", lambda a: a[1, :, ::-1], CUBE),
    ("GatherV2", lambda a, b: tf.stop_gradient(tf.gather(a, ids(b), axis=1)), CUBE, (3, 3)),
    ("GatherV2", lambda a, b: tf.stop_gradient(tf.gather(a, ids(b), batch_dims=1)), CUBE, (3, 3)),
    ("GatherNd ScatterNd", lambda a, b: tf.gather_nd(a, ids(b)), CUBE, (3, 3, 2)),
    ("MatrixSolve", lambda a, b: tf.linalg.solve(a + 9 * tf.eye(3), b), CUBE, CUBE),
    (
        "MatrixTriangularSolve",
        lambda a, b: tf.linalg.triangular_solve(a + 9 * tf.eye(3), b),
        *((3, 3), CUBE),
    ),
    (
        "SpaceToBatchND BatchToSpaceND",
        lambda a: tf.batch_to_space(
            tf.space_to_batch(a, [2, 3], [[0, 0], [1, 1]]), [2, 3], [[1, 0]] * 2
        ),
        IMAGES,
    ),
    (
        "Complex Real Imag Conj Angle ComplexAbs",
        lambda a, b: tf.math.angle(z := tf.math.conj(tf.complex(a, b))) + tf.abs(z),
        *(CUBE, CUBE),
    ),
    ("FFT IFFT", lambda a: tf.math.real(tf.signal.fft(tf.complex(a, a * a))), CUBE),
    ("FFT2D IFFT2D", lambda a: tf.math.real(tf.signal.fft2d(tf.complex(a, a * a))), CUBE),
    ("FFT3D IFFT3D", lambda a: tf.math.real(tf.signal.fft3d(tf.complex(a, a * a))), (3, 2, 2, 2)),
    ("RFFT IRFFT", lambda a: tf.stop_gradient(tf.signal.irfft(tf.signal.rfft(a))), IMAGES),
    ("RFFT2D IRFFT2D", lambda a: tf.stop_gradient(tf.signal.irfft2d(tf.signal.rfft2d(a))), IMAGES),
    ("OneHot", lambda a: tf.one_hot(ids(a), 3, axis=1), (3, 3)),
    ("StatelessRandomNormalV2", lambda a: tf.random.stateless_normal(like(a), SEED), (3, 7, 5)),
    ("MatrixDiagPartV3 MatrixDiagV3", tf.linalg.diag_part, CUBE),
    ("MatrixSetDiagV3", tf.linalg.set_diag, CUBE, (3, 3)),
    ("MatrixDiagV3", lambda a: tf.linalg.diag(a, padding_value=2), (3, 3)),
    (
        "Conv2D Conv2DBackpropInput Conv2DBackpropFilter",
        lambda a, b: nn.conv2d(a, b, 1, "SAME") + nn.conv2d(a, b, 1, "VALID")[:, :, :1],
        *(IMAGES, (1, 3, 4, 4)),
    ),
    ("StatelessRandomUniformV2", noise, (3, 7, 5)),
    ("StatelessRandomUniformV2", lambda a: noise(a, tf.bfloat16), (17, 3, 4)),
    (
        "Conv2D Conv2DBackpropInput Conv2DBackpropFilter",
        lambda a, b: nn.conv2d(a, b, 2, "SAME"),
        *(IMAGES, (3, 3, 4, 4)),
    ),
    (
        "Conv3D Conv3DBackpropInputV2 Conv3DBackpropFilterV2",
        lambda a, b: nn.conv3d(a, b, [1] * 5, "SAME"),
        *(VOLUMES, (2, 2, 2, 2, 2)),
    ),
    (
        "DepthwiseConv2dNative DepthwiseConv2dNativeBackpropInput "
        "DepthwiseConv2dNativeBackpropFilter",
        lambda a, b: raw.DepthwiseConv2dNative(input=a, filter=b, strides=[1] * 4, padding="SAME"),
        *(IMAGES, (3, 3, 4, 1)),
    ),
    (
        "AvgPool AvgPoolGrad MaxPool MaxPoolGrad",
        lambda a: nn.avg_pool2d(a, 2, 2, "SAME") + nn.max_pool2d(a, 2, 2, "SAME"),
        IMAGES,
    ),
    (
        "AvgPool3D AvgPool3DGrad MaxPool3D MaxPool3DGrad",
        lambda a: nn.avg_pool3d(a, 2, 2, "SAME") + nn.max_pool3d(a, 2, 2, "SAME"),
        VOLUMES,
    ),
    ("DepthToSpace SpaceToDepth", lambda a: nn.depth_to_space(a, 2), IMAGES),
    (
        "ResizeBilinear ResizeBilinearGrad ResizeNearestNeighbor ResizeNearestNeighborGrad",
        lambda a: tf.image.resize(a, (6, 6)) + tf.image.resize(a, (6, 6), "nearest"),
        IMAGES,
    ),
]


def kernel(*shape):
    return tf.constant(np.random.default_rng(1).standard_normal(shape, np.float32))


def convolved(rows, stride, padding, dilation=1):
    def function(a):
        # Made of `a`, so that it has a gradient.
        filters = kernel(rows, 2, 4, 4) * tf.reduce_mean(a)
        return nn.convolution(a, filters, [stride, 1], padding, dilations=[dilation, 1])

    return function


def padded(mode):
    return lambda a: tf.pad(a, [[0, 0], [3, 1], [0, 0], [0, 0]], mode)


def enlarged(method):
    return lambda a: tf.image.resize(a, [3 * like(a)[1], 4], method)


CONVOLUTION = "Conv2D Conv2DBackpropInput Conv2DBackpropFilter"
# The types of op that must slide along axis 1 of an image, and the function.
WINDOWS = [
    *(
        (CONVOLUTION, convolved(rows, stride, padding))
        for rows, stride in [(3, 1), (4, 1), (1, 2), (2, 3), (3, 2), (5, 2)]
        for padding in ("SAME", "VALID")
    ),
    (
        CONVOLUTION,
        lambda a: nn.conv2d(
            a, a[0, :3, :1, :, None] * kernel(3, 1, 4, 4), 2, [[0, 0], [2, 1], [0, 0], [0, 0]]
        ),
    ),
    ("SpaceToBatchND BatchToSpaceND", lambda a: nn.atrous_conv2d(a, kernel(3, 1, 4, 4), 3, "SAME")),
    *(
        (types, lambda a, pool=pool, how=how: pool(a, *how))
        for types, pool in [
            ("MaxPool MaxPoolGrad", nn.max_pool2d),
            ("AvgPool AvgPoolGrad", nn.avg_pool2d),
        ]
        for how in [(2, 2, "VALID"), (3, 2, "VALID"), (3, 2, "SAME"), (4, 1, "SAME")]
    ),
    ("Pad Slice", padded("CONSTANT")),
    ("MirrorPad MirrorPadGrad", padded("REFLECT")),
    ("MirrorPad MirrorPadGrad", padded("SYMMETRIC")),
    ("StridedSlice StridedSliceGrad", lambda a: a[:, 3:-2]),
    ("StridedSlice StridedSliceGrad", lambda a: a[0, None, : like(a)[1] - 1]),
    ("DepthToSpace SpaceToDepth", lambda a: nn.depth_to_space(a, 2)),
    ("ResizeBilinear ResizeBilinearGrad", enlarged("bilinear")),
    ("ResizeNearestNeighbor ResizeNearestNeighborGrad", enlarged("nearest")),
]

# Written out, so that an op that becomes pointwise in the table of traits is seen to need a test.
POINTWISE = """
    Acos Acosh Asin Atanh Digamma Erfinv Lgamma Rint
    Abs Add AddN AddV2 Asinh Atan Atan2 BitwiseAnd BitwiseOr BitwiseXor Cast Ceil ClipByValue
    Cos Cosh Div DivNoNan Elu EluGrad Equal Erf Erfc Exp Expm1 Floor FloorDiv FloorMod Greater
    GreaterEqual Identity Inv IsFinite IsInf IsNan LeakyRelu LeakyReluGrad Less LessEqual Log
    Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul MulNoNan Neg NotEqual OnesLike Pow
    PreventGradient RealDiv Reciprocal ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad Round Rsqrt
    RsqrtGrad SelectV2 Selu SeluGrad Sigmoid SigmoidGrad Sign Sin Sinh Softplus SoftplusGrad
    Softsign SoftsignGrad Sqrt SqrtGrad Square SquaredDifference StopGradient Sub Tan Tanh
    TanhGrad Xdivy Xlog1py Xlogy ZerosLike
""".split()  # noqa: SIM905


def whole_and_chunked(graph, op, split):
    """Each output of `op`, beside the same from a chunk at each end and one of the rest."""
    rows = (cut.rows(graph.known.dims(x)) // cut.inner for x, cut in graph.cuts(op, split))
    region = ChunkedRegion(op.outputs[0], 0, extents.shortest(*rows), splits={op: split})
    results = [op.outputs[index] for index in graph.axes[op].outputs]
    sweep = ChunkSweep(region, 1, [op], results)
    lengths, given = Lengths(sweep.extents(graph), {}), {id(x): x for x in op.inputs}
    setting = ChunkSetting(graph, sweep, Margins(graph, sweep), lengths, given)
    cuts, length = [*map(region.cut_of, results)], lengths.assumed(region.length)
    totals = [
        tf.zeros(setting.view_dims(y) if cut else setting.dims(y), y.dtype)
        for y, cut in zip(results, cuts)
    ]
    bounds = [0, 1, length - 1, length] if split.window else [0, 1, length]
    for start, end in itertools.pairwise(bounds):
        body = ChunkBody(setting, Positions(0, start, end - start))
        body.run(op)
        totals = [*map(body.gathered, totals, results)]
    return [[tf.reshape(x, [-1]) for x in pair] for pair in zip(results, totals)]


def all_splits(graph, op, shapes):
    axes, found = graph.axes[op], {}
    for is_output, side, tensors in (
        (False, axes.inputs, op.inputs),
        (True, axes.outputs, op.outputs),
    ):
        for index in side:
            for axis in range(graph.known.rank(tensors[index])):
                # A position has as few rows as the op allows.
                cuts = (Cut(axis, inner=extents.Extent(rows)) for rows in (1, 2, 3))
                splits = (graph.split(op, index, is_output, cut) for cut in cuts)
                if (split := next(filter(None, splits), None)) is None:
                    continue
                own = [
                    cut.rows(graph.known.dims(x)) // cut.inner for x, cut in graph.cuts(op, split)
                ]
                if min(map(shapes.length, own)) > 1 + bool(split.window):
                    found[repr((split.inputs, split.outputs))] = split
    return found.values()


def compare(function, types, values, specs, tolerance=1e-5):
    """Returns the types of op that were split."""
    split_types = set()

    def traced(*inputs):
        with tf.GradientTape() as tape:
            tape.watch([x for x in inputs if x.dtype.is_floating])
            result = function(*inputs)
        if getattr(result, "dtype", tf.bool).is_floating:
            tape.gradient(result, inputs, tf.sin(result) + 2)
        ops = inputs[0].graph.get_operations()
        # Only ops that lead to a result are split, and not those that make it.
        results = [raw.Snapshot(input=op.outputs[0]) for op in ops if op.type in types]
        known = Inference(inputs[0].graph.get_operations())
        nodes = [Node(op, (), ()) for op in inputs[0].graph.get_operations()]
        graph, pairs = StepGraph(nodes, known, results), {}
        shapes = Shapes(known, {id(x): value.shape for x, value in zip(inputs, values)}, None)
        for op in (op for op in graph.nodes if op.type in types):
            y = op.outputs[0]
            pairs[f"{op.name}, shape"] = [[tf.shape(y), tf.constant(shapes.of(y), tf.int32)]]
            for number, split in enumerate(
                all_splits(graph, op, shapes) if op in graph.axes else ()
            ):
                pairs[f"{op.name}, split {number}"] = whole_and_chunked(graph, op, split)
                split_types.add(op.type)
                split_types.update([f"{op.type} in strips"] * bool(split.window))
        return pairs

    for name, pairs in tf.function(traced, specs, autograph=False)(*values).items():
        for whole, chunked in pairs:
            whole, chunked = (np.asarray(x).astype(complex) for x in (whole, chunked))
            np.testing.assert_allclose(chunked, whole, 1e-5, tolerance, err_msg=name)
    return split_types


def pointwise_call(op_type):
    """The op on broadcasting operands of a dtype that it takes."""
    op_def = internals.op_def_of(op_type)
    options = {"Cast": {"DstT": tf.int32}}.get(op_type, {})

    def call(x, b):
        a = x
        if op_type.startswith(("Logical", "Bitwise")):
            a, b = (v > 0 if op_type.startswith("Logical") else ids(v, 16) for v in (a, b))
        broadcasts = not op_type.endswith("Grad") and op_type != "ClipByValue"
        operands = [a, b if broadcasts else tf.identity(a), a]
        operands = {"AddN": [[a, a]], "SelectV2": [ids(x) > 0, b, a]}.get(op_type, operands)
        names = [arg.name for arg in op_def.input_arg]
        return getattr(raw, op_type)(**dict(zip(names, operands)), **options)

    return call


class RulesTest(parameterized.TestCase):
    def values(self, shapes):
        rng = np.random.default_rng(0)
        return [rng.standard_normal(shape, np.float32) for shape in shapes]

    @parameterized.named_parameters((f"{i}_{case[0]}", *case) for i, case in enumerate(CASES))
    def test_static_and_unknown_lengths(self, types, function, *shapes):
        values, types = self.values(shapes), set(types.split())
        self.assertContainsSubset(
            types, compare(function, types, values, [*map(tf.TensorSpec, shapes)])
        )
        # Features and the sizes of images are known.
        specs = [
            tf.TensorSpec(
                [None if n > 1 and i < (1 if len(s) > 3 else 2) else n for i, n in enumerate(s)]
            )
            for s in shapes
        ]
        if any("Conv" in name for name in types):
            specs[1] = tf.TensorSpec(shapes[1])
        self.assertNotEmpty(compare(function, types, values, specs))

    @parameterized.named_parameters((f"{i}_{case[0]}", *case) for i, case in enumerate(WINDOWS))
    def test_windows_at_drawn_sizes(self, types, function):
        rng, types = np.random.default_rng(len(types)), set(types.split())
        for side in (int(rng.integers(19, 30)), None):
            values = self.values([(2, side or int(rng.integers(19, 30)), 4, 4)])
            found = compare(function, types, values, [tf.TensorSpec([2, side, 4, 4])], 1e-4)
            self.assertContainsSubset({f"{name} in strips" for name in types}, found)

    # A few in each trace: the time of a trace grows as the square of its results.
    @parameterized.parameters(range(0, len(POINTWISE), 6))
    def test_pointwise_ops(self, start):
        types = POINTWISE[start : start + 6]

        def every(a, b):
            return [pointwise_call(op_type)(a, b) for op_type in types]

        shapes = (3, 3), (3, 1)
        found = compare(every, types, self.values(shapes), [*map(tf.TensorSpec, shapes)])
        self.assertCountEqual(found, types)

    @parameterized.named_parameters(
        ("repeated_heads", lambda a, b: keras.ops.repeat(a, 2, axis=2)),
        ("picked_logits", lambda a, b: keras.ops.take_along_axis(a, ids(b), axis=-1)),
        ("common_shape", lambda a, b: a * tf.ones(tf.broadcast_dynamic_shape(like(b), like(a)))),
        (
            "edited_shape",
            lambda a, b: a * tf.ones(tf.tensor_scatter_nd_update(like(a), [[2]], [1])),
        ),
        ("identity_mask", lambda a, b: a @ tf.transpose(a, [0, 2, 1]) - tf.eye(like(a)[1])),
        ("shifted", lambda a, b: a[:, :-1] * b[:, 1:]),
        ("diagonal", lambda a, b: tf.linalg.diag_part(a @ tf.transpose(a, [0, 2, 1]))),
        ("pointwise_convolution", lambda a, b: nn.conv1d(a, tf.ones([1, 3, 3]), 1, "VALID")),
    )
    def test_an_unknown_length_is_followed_through(self, function):
        @tf.function(input_signature=[tf.TensorSpec([None, None, n]) for n in (3, 1)])
        def gradient(a, b):
            return tf.gradients(tf.sin(function(a, b)), a)

        ops = gradient.get_concrete_function().graph.get_operations()
        known = Inference(ops)
        on_values = [op for op in ops if op.inputs and any(y.dtype.is_floating for y in op.outputs)]
        self.assertEmpty([op.name for op in on_values if known.axes_of(op) is None])

    def test_a_length_is_right_in_a_tensor_of_more_values_than_an_int32_counts(self):
        batch, steps = (extents.of_axis(tf.zeros([n, 0]), 0) for n in (8, 4096))
        rows = extents.of_axis(tf.zeros([8, 0]), 0)
        width = extents.quotient(batch * steps * extents.Extent(2**17), rows)
        self.assertEqual(int(Lengths([width], {}).exact(width)), 2**29)

    def test_no_rule_goes_untested(self):
        tested = {*POINTWISE, *" ".join(case[0] for case in CASES).split()}
        tested.update(" ".join(case[0] for case in WINDOWS).split())
        self.assertSetEqual(tested, {name for name, own in table.RECORDS.items() if own.axes})
        tested.update(WHOLE)
        self.assertEmpty({name for name, own in table.RECORDS.items() if own.shape} - tested)

    def test_the_shape_of_an_op_that_runs_whole(self):
        for name, make in WHOLE.items():
            graphs = [tf.Graph(), tf.Graph()]
            for graph, rows in zip(graphs, (None, 5)):
                with graph.as_default():
                    make(tf.compat.v1.placeholder(tf.float32, [rows, 4, 4, 2]))
            unknown, static = (
                [op for op in g.get_operations() if op.type == name][-1] for g in graphs
            )
            known = Inference(graphs[0].get_operations())
            [x], dims = known.inputs, known.dims(unknown.outputs[0])
            self.assertEqual([*map(id, extents.sources_of(dims))], [id(x)], name)
            found = Shapes(known, {id(x): (5, 4, 4, 2)}, None).of(unknown.outputs[0])
            self.assertEqual(list(found), static.outputs[0].shape.as_list(), name)

    def test_no_op_has_two_records(self):
        names = [name for own in table.FAMILIES for key in own.RECORDS for name in key.split()]
        self.assertCountEqual(names, table.RECORDS)
