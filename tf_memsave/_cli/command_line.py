"""The `tf-memsave` command."""

import argparse
import dataclasses
import pathlib
import sys
import zipfile
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

import tf_memsave.layers  # noqa: F401  Registers the layers that a model file may name.
from tf_memsave._api.inspect import BudgetOutOfReach, inspect
from tf_memsave._cli.check.command import run_checks
from tf_memsave._report.report import Report
from tf_memsave._report.tables import printable
from tf_memsave._schedule.budget import BudgetLike, parse_budget


def main(argv: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(argv)
    try:
        if flags.command == "check":
            return 0 if run_checks(flags.steps) else 1
        _inspect_file(flags)
    except (OSError, ValueError) as error:
        print(f"tf-memsave: {_lines(error)}", file=sys.stderr)
        return 1
    return 0


def _lines(error: Exception) -> str:
    return "\n".join(map(printable, str(error).split("\n")))  # It may name layers of the file.


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tf-memsave")
    summary = "predict a saved model's training memory, with and without checkpointing"
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("inspect", help=summary, description=summary).add_argument
    add("model", type=pathlib.Path, help="a .keras file; it is loaded in Keras' safe mode")
    add("--batch-size", type=_count, default=32, metavar="N", help="default: %(default)s")
    add("--steps", type=_count, metavar="N", help="the length of input dimensions left open")
    add(
        "--memory-budget",
        type=_budget,
        metavar="B",
        help="bytes, a size (512MiB), a share (25%%), or auto for what this machine has free",
    )
    add("--checkpoints", choices=["memory", "speed"], default="memory", help="default: %(default)s")
    add("--html", type=pathlib.Path, metavar="FILE", help="also write the report as a page")
    add("--json", action="store_true", help="print JSON instead of tables")
    summary = "compare values, memory and time with stock Keras on this machine's GPU or CPU"
    add = commands.add_parser("check", help=summary, description=summary).add_argument
    add("--steps", type=_count, default=1000, metavar="N", help="sequence length; default: 1000")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number.")
    return int(text)


def _budget(text: str) -> BudgetLike:
    budget = int(text) if text.isdecimal() else text
    try:
        parse_budget(budget, allows_auto=True)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return budget


def _inspect_file(flags: argparse.Namespace) -> None:
    if flags.html and flags.html.resolve() == flags.model.resolve():
        raise ValueError(f"--html {flags.html} would overwrite the model. Name another file.")
    if flags.html and not flags.html.resolve().parent.is_dir():
        raise ValueError(f"--html {flags.html} is in no existing folder. Create the folder first.")
    model = _load(flags.model)
    step, args, notes = _training_step(model, _input_specs(model, flags.batch_size, flags.steps))
    budget = flags.memory_budget
    try:
        report = inspect(step, args, checkpoints=flags.checkpoints, memory_budget=budget)
    except BudgetOutOfReach as refusal:
        if refusal.report is not None:
            _show(refusal.report, model, notes, flags)
        raise
    _show(report, model, notes, flags)


def _show(report: Report, model: keras.Model, notes: list[str], flags: argparse.Namespace) -> None:
    # A model from a file has no source lines: only this command's own would show.
    listed: dict[str, Any] = {
        name: [dataclasses.replace(group, source="") for group in getattr(report, name)]
        for name in ("kept", "largest", "largest_after", "chunks")
    }
    unhandled = [*report.unhandled, *notes]
    report = dataclasses.replace(report, name=model.name, unhandled=unhandled, **listed)
    print(report.to_json() if flags.json else report)
    if flags.html:
        flags.html.write_text(report.to_html(), encoding="utf-8")


def _load(path: pathlib.Path) -> keras.Model:
    if not path.is_file():
        raise ValueError(f"There is no file {path}. Give the path of a saved .keras model.")
    # Some releases of Keras ignore safe mode for the older formats.
    if path.suffix != ".keras":
        raise ValueError(f'{path} is not a .keras file. Save it with model.save("model.keras").')
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is damaged: it is not a whole zip archive. Save the model again.")
    try:
        model = keras.saving.load_model(path.resolve(), safe_mode=True)
    except Exception as error:  # What a damaged file makes Keras raise is not limited.
        reason = str(error).strip().partition("\n")[0][:300]
        raise ValueError(
            f"{path} could not be loaded. It is damaged, or it needs code of its own, which safe "
            "mode does not run; for that, load it in Python and call tf_memsave.inspect. "
            f"Keras said: {reason!r}"
        ) from error
    if not isinstance(model, keras.Model) or not model.trainable_weights:
        raise ValueError(f"{path} holds no trainable weights. Build the model before saving it.")
    return model


def _input_specs(model: keras.Model, batch_size: int, steps: int | None) -> Any:
    inputs = (
        model.inputs[0] if isinstance(model, keras.Sequential) else getattr(model, "input", None)
    )
    if inputs is None:
        raise ValueError(
            f"The model {model.name!r} does not declare its inputs. Load it in Python and call "
            "tf_memsave.inspect."
        )
    shapes = [tensor.shape for tensor in keras.tree.flatten(inputs)]
    is_open = any(None in shape[1:] for shape in shapes)
    if is_open and steps is None:
        raise ValueError(
            f"The model's inputs have the shapes {shapes}. Give a length with --steps."
        )
    if steps is not None and not is_open and all(steps not in shape[1:2] for shape in shapes):
        raise ValueError(
            f"--steps {steps} has no dimension to fill: the model's inputs have the shapes "
            f"{shapes}. Leave it out."
        )

    def spec(tensor: keras.KerasTensor) -> tf.TensorSpec:
        lengths = [steps if length is None else length for length in tensor.shape[1:]]
        return tf.TensorSpec([batch_size, *lengths], tensor.dtype)

    return keras.tree.map_structure(spec, inputs)


def _training_step(
    model: keras.Model, inputs: Any
) -> tuple[Callable[..., Any], tuple[Any, ...], list[str]]:
    """The step to inspect, its arguments, and what had to be assumed."""
    targets = _target_specs(model, inputs)
    optimizer = getattr(model, "optimizer", None)
    if targets is not None and optimizer is not None:
        return model.train_step, ((inputs, targets),), []  # As in `fit`, with the metrics.

    @tf.autograph.experimental.do_not_convert
    def step(x: Any, y: Any) -> Any:
        with tf.GradientTape() as tape:
            outputs = model(x, training=True)
            if y is None:
                squares = [tf.cast(t, tf.float32) ** 2 for t in keras.tree.flatten(outputs)]
                penalties = [tf.cast(t, tf.float32) for t in model.losses]
                loss = sum(map(tf.reduce_mean, [*squares, *penalties]))
            else:
                loss = model.compute_loss(x, y, outputs)
        gradients = tape.gradient(loss, model.trainable_weights)
        if optimizer is None:
            return gradients
        optimizer.apply(gradients, model.trainable_weights)
        return loss

    step.__name__ = model.name
    notes = []
    if targets is None:
        notes.append("A mean square of the outputs replaces the model's loss and metrics.")
    if optimizer is None:
        notes.append("The model was saved with no optimizer, so none is counted.")
    return step, (inputs, targets), notes


def _target_specs(model: keras.Model, inputs: Any) -> Any:
    """A target for each output; None if an output has no loss, or one that takes something else."""
    symbolic = keras.tree.map_structure(lambda s: keras.KerasTensor(s.shape, s.dtype.name), inputs)
    outputs = model.compute_output_spec(symbolic)
    flat, loss = keras.tree.flatten(outputs), getattr(model, "loss", None)
    if isinstance(loss, dict) and not isinstance(outputs, dict):
        loss = [loss.get(name) for name in getattr(model, "output_names", ())]
    losses = keras.tree.flatten(loss) if keras.tree.is_nested(loss) else [loss] * len(flat)
    if len(losses) != len(flat):
        return None
    specs = [own and _target_spec(own, output) for own, output in zip(losses, flat)]
    return keras.tree.pack_sequence_as(outputs, specs) if None not in specs else None


def _target_spec(loss: Any, output: keras.KerasTensor) -> tf.TensorSpec | None:
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    labels, values = tf.TensorSpec(output.shape[:-1], tf.int32), tf.TensorSpec(output.shape)
    candidates = [labels] if "sparse" in name.lower() else [values, labels]
    return next((spec for spec in candidates if _accepts(loss, spec, values)), None)


def _accepts(loss: Any, targets: tf.TensorSpec, outputs: tf.TensorSpec) -> bool:
    function = tf.function(lambda y, z: keras.losses.get(loss)(y, z), autograph=False)
    try:
        function.get_concrete_function(targets, outputs)
    except (TypeError, ValueError):
        return False
    return True
