"""When the layers take the native kernel, and that all else still works when they do."""

import os
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

import tf_memsave as ms
from tests import processes
from tests import recurrent_support as support
from tests.kernels.native_ops_test import LIBRARY, Case, assert_same_bits
from tf_memsave._kernels.native import library, ops

pytestmark = pytest.mark.skipif(isinstance(LIBRARY, str), reason=str(LIBRARY))
FLOAT32 = {"dtype": "float32", "tolerance": 2e-5}


def pair(kind, steps=7, dtype="float32", **options):
    layers = [
        support.make_layer(source, kind, dtype, segment_length=4, **options)
        for source in (keras.layers, ms.layers)
    ]
    x = support.make_input(kind, steps, "float32")
    support.share_weights(*layers, x.shape)
    return *layers, x


def kernels_of(function, *args):
    graph_def = function.get_concrete_function(*args).graph.as_graph_def()
    found = set()
    for body in graph_def.library.function:
        found |= {"native" for node in body.node_def if node.op == ops.FORWARD}
        found |= {"XLA"} if body.attr["_XlaMustCompile"].b else set()
    return found


def test_float32_runs_natively_and_compiles_nothing():
    _, layer, x = pair("stack")
    assert kernels_of(tf.function(layer), x) == {"native"}
    assert library.describe().startswith(f"native ({LIBRARY.instruction_sets[0]}, ")


def test_other_dtypes_run_on_xla():
    layer, x = support.make_layer(ms.layers, "GRU", segment_length=4), support.make_input("GRU", 7)
    assert kernels_of(tf.function(layer), x) == {"XLA"}


@pytest.mark.parametrize(("kind", "options"), [("stack", {}), ("GRU", {"reset_after": False})])
def test_bfloat16_runs_natively_and_is_no_further_from_float32_than_keras(kind, options):
    x, mask = support.make_input(kind, 11, "bfloat16"), support.make_mask(11)
    options = {"return_sequences": True, "segment_length": 4, **options}
    exact = support.make_layer(keras.layers, kind, "float32", **options)
    stock, ours = (
        support.make_layer(source, kind, "mixed_bfloat16", **options)
        for source in (keras.layers, ms.layers)
    )
    for layer in (stock, ours):
        support.share_weights(exact, layer, x.shape)
    results = [
        support.results_and_gradients(own, "eager", x, mask=mask) for own in (exact, stock, ours)
    ]
    assert kernels_of(tf.function(ours), x) == {"native"}
    support.assert_same(results[2], results[1], 5e-2)
    flat = [
        np.concatenate([np.ravel(y).astype(float) for y in tf.nest.flatten(r)]) for r in results
    ]
    assert np.linalg.norm(flat[2] - flat[0]) <= np.linalg.norm(flat[1] - flat[0])


def test_a_function_that_ran_natively_can_still_be_compiled():
    stock, layer, x = pair("SimpleRNN")
    inner = tf.function(layer)
    inner(x)
    support.assert_same(tf.function(lambda x: inner(x), jit_compile=True)(x), stock(x), 1e-5)


def test_the_switch(monkeypatch):
    _, layer, x = pair("SimpleRNN")
    monkeypatch.setenv("TF_MEMSAVE_NATIVE", "0")
    assert kernels_of(tf.function(layer), x) == {"XLA"}
    assert library.describe() == "XLA, since TF_MEMSAVE_NATIVE=0 turns the native kernel off"
    monkeypatch.setenv("TF_MEMSAVE_NATIVE", "baseline")
    assert library.describe().startswith("native (baseline, ")
    assert library.settings()["instructions"] == "baseline"
    monkeypatch.setenv("TF_MEMSAVE_NATIVE", "no")
    with pytest.raises(ValueError, match="TF_MEMSAVE_NATIVE='no' is not a setting"):
        layer(x)


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        ("stack", "eager", {"return_sequences": True, "dropout": 0.3, "recurrent_dropout": 0.3}),
        ("LSTM", "dynamic", {"go_backwards": True, "return_sequences": True, "dropout": 0.3}),
        ("GRU", "graph", {"reset_after": False, "unroll": True}),
        ("GRU", "graph", {"memory_budget": "50%", "steps": 150}),
    ],
)
def test_layers_match_keras(kind, mode, options):
    support.compare(kind, mode, masked=True, with_state=True, training=True, **FLOAT32, **options)


def test_a_state_of_one_row_with_recurrent_dropout():
    stock, ours, x = pair("SimpleRNN", recurrent_dropout=0.5, unroll=True)
    state = [tf.ones([1, support.UNITS])]
    results = [
        support.results_and_gradients(layer, "eager", x, state, training=True)
        for layer in (ours, stock)
    ]
    support.assert_same(*results, 2e-5)


def test_only_some_weights_of_a_stack_are_watched():
    def gradients(layer):
        weights = [layer.trainable_weights[i].value for i in (1, 3, 4, 5)]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights)
            y = layer(x)
        return tape.gradient(y, weights)

    stock, ours, x = pair("stack")
    support.assert_same(gradients(ours), gradients(stock), 2e-5)


def second_order(layer, x):
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            y = layer(x)
        penalty = support.scalar_loss(inner.gradient(y, layer.trainable_weights))
    return outer.gradient(penalty, layer.trainable_weights)


def forward_mode(layer, x):
    with tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as accumulator:
        y = layer(x)
    return accumulator.jvp(y)


def jacobian(layer, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x)
    return tape.jacobian(y, [x, layer.cell.kernel])


def persistent_tape_outside_a_function(layer, x):
    with tf.GradientTape(persistent=True) as tape:
        y = tf.function(layer)(x)
    return tape.gradient(y, layer.trainable_weights)


def per_example_gradients(layer, x):
    def gradients(row):
        with tf.GradientTape() as tape:
            y = layer(row[tf.newaxis])
        return tape.gradient(y, layer.trainable_weights)

    if isinstance(layer, ms.layers.GRU):
        return tf.vectorized_map(gradients, x)
    return [*map(tf.stack, zip(*map(gradients, x)))]


@pytest.mark.parametrize(
    "derivative",
    [
        second_order,
        forward_mode,
        jacobian,
        persistent_tape_outside_a_function,
        per_example_gradients,
    ],
)
@pytest.mark.slow
def test_other_derivatives(derivative):
    stock, ours, x = pair("GRU")
    support.assert_same(derivative(ours, x), derivative(stock, x), 5e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("mixed_bfloat16", 5e-2)])
def test_a_signature_that_was_traced_before_the_save_loads_without_the_ops(
    dtype, tolerance, tmp_path
):
    stock, layer, x = pair("stack", dtype=dtype, return_sequences=True, go_backwards=True)
    mask = support.make_mask(7)

    def step(layer, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, mask=mask)
        gradients = tape.gradient(y, [x, *layer.trainable_weights])
        return {"y": y, "gradients": tf.concat([tf.reshape(g, [-1]) for g in gradients], 0)}

    module, function = tf.Module(), tf.function(lambda x: step(layer, x))
    module.weights = [variable.value for variable in layer.variables]
    assert kernels_of(function, x) == {"native"}
    tf.saved_model.save(module, str(tmp_path), function.get_concrete_function(x))
    saved = saved_model_pb2.SavedModel.FromString((tmp_path / "saved_model.pb").read_bytes())
    used = {op.name for op in saved.meta_graphs[0].meta_info_def.stripped_op_list.op}
    assert "MatMul" in used and not used & {*ops.NAMES}
    served = tf.saved_model.load(str(tmp_path))
    support.assert_same(served.signatures["serving_default"](x), step(stock, x), tolerance)


def status_of_a_forked_child():
    case = Case("lstm", 8, 32, 64, 64)
    constants, state, span = case.arguments()
    run = lambda: ops.forward(case.config, constants, state, span, True, threads=3)
    expected = run()
    if not (child := os.fork()):
        signal.alarm(20)
        try:
            assert_same_bits(run(), expected)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1]


@pytest.mark.slow
def test_the_ops_run_after_a_fork():
    assert processes.call(status_of_a_forked_child) == 0


def threads_with_a_setting(count):
    tf.config.threading.set_intra_op_parallelism_threads(count)
    return library.threads()


def test_it_follows_the_intra_op_setting():
    assert processes.call(threads_with_a_setting, 5) == 5


def test_an_empty_batch():
    _, layer, x = pair("LSTM")
    y, (d_x, _, d_weights) = support.results_and_gradients(layer, "eager", x[:0])[0]
    assert (y.shape, d_x.shape) == ((0, support.UNITS), x[:0].shape)
    assert not any(np.any(d) for d in d_weights)
