"""`inspect`, its report, and the `tf-memsave` command."""

import contextlib
import dataclasses
import io
import json
import pathlib
import tempfile
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_memsave as ms
from tests import memory_probe
from tests.steps import assert_close, gradient_step, mlp, normal
from tf_memsave._cli import command_line
from tf_memsave._report.batch_search import largest_batch

MIB = 2**20
SPEC = tf.TensorSpec([1024, 8])
ACTIVATION = 1024 * 8 * 4


def wide_step(**options):
    step, x = gradient_step(mlp(24, 16)), normal(32768, 16)
    function = tf.function(ms.checkpoint_gradients(step, **options))
    return lambda: function(x)


class InspectTest(parameterized.TestCase):
    def test_reports_without_changing_a_variable(self):
        model = mlp(8)
        model.compile("adam", "mse")
        model.optimizer.build(model.trainable_weights)
        variables = [*model.variables, *model.optimizer.variables]
        before = [np.array(variable) for variable in variables]
        report = ms.inspect(model.train_step, args=((normal(1024, 8), SPEC),))
        assert_close([np.array(variable) for variable in variables], before, tolerance=0)

        self.assertBetween(report.peak_bytes_before, 9 * ACTIVATION, 12 * ACTIVATION)
        self.assertLess(report.peak_bytes_after, 0.75 * report.peak_bytes_before)
        self.assertAlmostEqual(report.weights_bytes, 4 * model.count_params(), delta=32)
        self.assertAlmostEqual(report.optimizer_bytes, 8 * model.count_params(), delta=32)
        self.assertBetween(report.extra_compute, 0.05, 0.5)
        self.assertEqual(max(report.timeline_after), report.peak_bytes_after)
        self.assertIn(model.layers[0].name, " ".join(group.layer for group in report.largest))
        self.assertLess(sum(group.bytes for group in report.kept), report.peak_bytes_after)

    @pytest.mark.usefixtures("source_lines")
    def test_every_form_of_the_report(self):
        report = ms.inspect(gradient_step(mlp()), kwargs={"x": tf.TensorSpec([None, 8])})
        self.assertRegex(report.largest[0].source, r"^steps\.py:\d+$")
        self.assertRegex(str(report), r"Peak of the step +[\d.]+KiB +[\d.]+KiB")
        self.assertIn("(None, 8) was taken to be (32, 8)", str(report))
        data = json.loads(report.to_json())
        self.assertEqual(data["peak_bytes_after"], report.peak_bytes_after)
        costs = [point["extra_compute"] for point in data["trade_off"]]
        self.assertGreater(len(costs), 2)
        self.assertEqual(costs, sorted(costs, reverse=True))
        self.assertLen(report.plot().axes, 2)

        hostile = "<script>\x1b[2J"
        layers = [dataclasses.replace(report.kept[0], layer=hostile, source=hostile)]
        report = dataclasses.replace(
            report, name=hostile, advice=hostile, kept=layers, loops=[hostile], unhandled=[hostile]
        )
        self.assertNotIn("\x1b", str(report))
        for page in (report.to_html(), report._repr_html_()):
            self.assertNotIn("<script", page)
            self.assertIn("&lt;script&gt;", page)

    def test_the_json_has_every_field_that_earlier_releases_wrote(self):
        report = ms.inspect(gradient_step(mlp(2)), (SPEC,), memory_budget="1MiB")
        data = json.loads(report.to_json())
        numbers = """budget_bytes batch_size peak_bytes_before peak_bytes_after weights_bytes
            optimizer_bytes largest_batch_before largest_batch_after"""
        lists = "kept largest loops unhandled timeline_before timeline_after trade_off"
        kinds = {int: numbers, list: lists, str: "name checkpoints", float: "extra_compute"}
        for kind, names in kinds.items():
            for name in names.split():
                self.assertIsInstance(data[name], kind, name)
        for group in (data["kept"][0], data["largest"][0]):
            self.assertSameElements(group, ["layer", "op", "shape", "source", "count", "bytes"])
            self.assertEqual(group["bytes"], group["count"] * 4 * np.prod(group["shape"]))
        self.assertSameElements(data["trade_off"][0], ["peak_bytes", "extra_compute"])

    @parameterized.parameters(False, True)
    def test_layers_that_run_twice_take_a_third_more_compute(self, chunking):
        """A backward pass is two forward passes' work, and the step has little else."""
        layers = [keras.layers.GRU(128, return_sequences=True) for _ in range(2)]
        step = gradient_step(keras.Sequential([keras.Input((4096, 128)), *layers]))
        report = ms.inspect(step, (tf.TensorSpec([16, 4096, 128]),), chunking=chunking)
        self.assertEqual(bool(report.chunks), chunking)
        self.assertAlmostEqual(report.extra_compute, 1 / 3, delta=0.05)
        self.assertEqual(report.trade_off[-1].extra_compute, 0)
        self.assertEmpty(report.unhandled)

    def test_a_loop_that_keeps_everything_takes_no_more_compute(self):
        weight = tf.Variable(tf.eye(64))

        def step(h, **options):
            with tf.GradientTape() as tape:
                body = lambda i, h: (i + 1, tf.tanh(h @ weight))
                _, h = ms.while_loop(lambda i, _: i < 900, body, (0, h), **options)
            return tape.gradient(h, weight)

        for budget, expected in (("1GiB", 0), (None, 1 / 3)):
            options = {"maximum_iterations": 900, "memory_budget": budget}
            report = ms.inspect(step, (tf.TensorSpec([64, 64]),), options)
            self.assertAlmostEqual(report.extra_compute, expected, delta=0.05)

    def test_the_largest_batch_fits_and_a_larger_one_does_not(self):
        step = gradient_step(mlp(6))
        report = ms.inspect(step, (SPEC,), memory_budget="1MiB")
        batch = report.largest_batch_after
        self.assertGreater(batch, 1.3 * report.largest_batch_before)
        fitting = ms.checkpoint_gradients(step, memory_budget="1MiB")
        tf.function(fitting).get_concrete_function(tf.TensorSpec([batch, 8]))
        with self.assertRaisesRegex(ValueError, "smallest budget.*largest batch that fits"):
            ms.inspect(step, (tf.TensorSpec([int(1.03 * batch), 8]),), memory_budget="1MiB")

    @parameterized.parameters((10**6, 999), (1500, 0), (2000, 1), (33_000, 32))
    def test_batch_search(self, budget, largest):
        found = largest_batch(lambda batch: 1000 + 1000 * batch, 32, budget)
        self.assertBetween(found, 0.99 * largest, largest)

    def test_batch_search_where_chunks_set_in(self):
        def peak_at(bytes_a_row):
            return lambda batch: 1000 * batch if batch < 500 else 3000 + bytes_a_row * batch

        self.assertIsNone(largest_batch(peak_at(0), 32, 10**6))
        self.assertBetween(largest_batch(peak_at(4), 4, 10**6), 0.99 * 249_250, 249_250)

    def test_a_decorated_step_is_inspected_under_its_own_options(self):
        step = tf.function(ms.checkpoint_gradients(gradient_step(mlp(6)), checkpoints="speed"))
        report = ms.inspect(step, (SPEC,))
        self.assertEqual(report.peak_bytes_after, report.peak_bytes_before)
        self.assertRegex(report.unhandled[0], "No plan with checkpoints='speed'")
        report = ms.inspect(step, (SPEC,), checkpoints="memory")
        self.assertLess(report.peak_bytes_after, report.peak_bytes_before)

    def test_bad_arguments(self):
        with self.assertRaisesRegex(TypeError, r"args=\(x,\)"):
            ms.inspect(gradient_step(mlp(1)), normal(4, 8))
        with self.assertRaisesRegex(ValueError, "returns nothing that it computes"):
            ms.inspect(lambda x: None, (SPEC,))

    @parameterized.parameters(({}, None), ({"memory_budget": "14MiB"}, 1))
    @pytest.mark.slow
    def test_a_real_process_takes_what_is_predicted(self, options, threads):
        step = ms.checkpoint_gradients(gradient_step(mlp(24, 16)), **options)
        report = ms.inspect(step, (tf.TensorSpec([32768, 16]),))
        measured = MIB * memory_probe.peak_mib(wide_step, inter_op_threads=threads, **options)
        self.assertAlmostEqual(measured / report.peak_bytes_after, 1, delta=0.15)
        self.assertLess(measured, report.peak_bytes_before / 2.5)


class CommandTest(absltest.TestCase):
    def setUp(self):
        self.folder = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.path = self.folder / "model.keras"

    def run_command(self, *flags):
        output = io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            status = command_line.main(["inspect", str(self.path), *map(str, flags)])
        return status, output.getvalue()

    def assert_refused(self, message, *flags):
        status, output = self.run_command(*flags)
        self.assertEqual(status, 1)
        self.assertRegex(output, message)

    def test_a_saved_sequence_model(self):
        layers = [keras.layers.SimpleRNN(32), keras.layers.Dense(5, "softmax")]
        model = keras.Sequential([keras.Input((None, 4)), *layers], name="a>b")
        model.compile("adam", "sparse_categorical_crossentropy")
        model.save(self.path)
        self.assert_refused("Give a length with --steps")
        page = self.folder / "report.html"
        status, output = self.run_command(
            "--batch-size=256", "--steps=900", "--json", "--html", page
        )
        self.assertEqual(status, 0)
        data = json.loads(output)
        self.assertGreater(data["peak_bytes_before"], 900 * 256 * 32 * 4)
        self.assertLess(data["peak_bytes_after"], data["peak_bytes_before"] / 2)
        self.assertIn("a&gt;b at batch 256", page.read_text(encoding="utf-8"))

    def test_it_predicts_what_fit_takes_with_the_saved_losses_and_metrics(self):
        inputs = keras.Input((4,))
        heads = [keras.layers.Dense(n, name=name)(inputs) for name, n in (("z", 64), ("a", 1))]
        model = keras.Model(inputs, heads)
        losses = {"z": "sparse_categorical_crossentropy", "a": "mse"}
        metrics = {"a": [keras.metrics.Precision(list(np.geomspace(0.01, 0.9, 500)), name="picky")]}
        model.compile("sgd", losses, metrics=metrics)
        model.save(self.path)
        status, output = self.run_command("--json")
        self.assertEqual(status, 0, output)
        data = json.loads(output)
        targets = [tf.TensorSpec([32], tf.int32), tf.TensorSpec([32, 1])]
        expected = ms.inspect(model.train_step, ((tf.TensorSpec([32, 4]), targets),))
        self.assertEqual(data["peak_bytes_after"], expected.peak_bytes_after)
        self.assertEqual(data["largest_after"][0]["layer"], "metric picky")

    def test_auto(self):
        mlp(1).save(self.path)
        self.assertRegex(self.run_command("--memory-budget=auto")[1], r'"auto" \(.* of the .* free')

    def test_a_loss_that_takes_labels_is_given_labels(self):
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(5)])
        model.compile("sgd", ms.losses.LinearCrossEntropy())
        model.save(self.path)
        status, output = self.run_command()
        self.assertEqual(status, 0, output)
        self.assertNotIn("A mean square", output)

    def test_mixed_precision_with_a_penalty_and_no_loss(self):
        layer = keras.layers.Dense(4, dtype="mixed_float16", activity_regularizer="l2")
        keras.Sequential([keras.Input((4,)), layer]).save(self.path)
        status, output = self.run_command()
        self.assertEqual(status, 0, output)
        self.assertIn("A mean square", output)

    def test_a_budget(self):
        mlp(4).save(self.path)
        self.assertRegex(
            self.run_command("--memory-budget=65536")[1], r"Largest batch in 64KiB +\d"
        )
        page = self.folder / "smallest.html"
        self.assert_refused("smallest budget that works", "--memory-budget=1KiB", "--html", page)
        self.assertIn("Advice", page.read_text(encoding="utf-8"))
        self.assert_refused("would overwrite the model", "--html", self.path)

    def test_missing_and_damaged_files(self):
        self.assert_refused("There is no file")
        self.path.write_bytes(b"PK not a model")
        self.assert_refused("is damaged")
        with zipfile.ZipFile(self.path, "w") as archive:
            archive.writestr("config.json", "{")
        self.assert_refused("could not be loaded")

    def test_code_in_the_file_is_not_run(self):
        layers = [keras.layers.Dense(2), keras.layers.Lambda(lambda x: 2 * x)]
        keras.Sequential([keras.Input((2,)), *layers]).save(self.path)
        self.assert_refused("safe mode does not run")


if __name__ == "__main__":
    absltest.main()
