"""Prints the time that the planner predicts for each converted step, beside the measured one.

python -m benchmarks.predicted_time                     every model, on each kind of device here
python -m benchmarks.predicted_time unet --devices xla  one model, under XLA

The planner's rates are those of one machine. A few large ops are timed too, and every prediction
is scaled by how much longer they take here.
"""

import os
import statistics
import sys
import time

import keras
import tensorflow as tf

from benchmarks import budget_steps, model_commands, tensorflow_steps
from benchmarks.workloads import zoo
from tf_memsave import _target
from tf_memsave._ops import histories, timing

# Whether oneDNN is on, and whether XLA compiles the step.
DEVICES = {"onednn": ("1", False), "no-onednn": ("0", False), "xla": ("1", True)}
TOLERANCE = 0.3
_TURNS = 5


def seconds_of(run):
    def once():
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    run()
    return min(once() for _ in range(_TURNS))


def slowness():
    """The measured time of some products and sums, over the predicted one."""
    x, weights = tf.ones([16384, 96]), tf.eye(96)

    @tf.function(autograph=False)
    def layers(h):
        for _ in range(8):
            h = tf.maximum(h @ weights, h) * x + h
        return h

    ops = layers.get_concrete_function(x).graph.get_operations()
    predicted = timing.seconds_of(ops, histories.AsTraced(), _target.device())
    return seconds_of(lambda: layers(x).numpy()) / predicted


def compare(model, xla):
    """The predicted and the measured seconds of a step."""
    keras.utils.set_random_seed(0)
    training = zoo.training(model)
    traces = budget_steps.watch_traces(training.model)
    step = tensorflow_steps.training_step(training, {}, xla)
    step.to_arrays(step.run())
    return max(outcome.seconds for outcome in traces[-1].outcomes), seconds_of(step.run)


def _print_rows(device, models):
    """Returns how many are within the tolerance, and the scale of the predictions."""
    # One reading of the slowness can be off by half, so it is read beside every model.
    readings = [(slowness(), *compare(model, DEVICES[device][1])) for model in models]
    scale, hits = statistics.median(reading[0] for reading in readings), 0
    for model, (_, predicted, measured) in zip(models, readings, strict=True):
        predicted *= scale
        hits += abs(predicted / measured - 1) <= TOLERANCE
        cells = device, model, f"{predicted:.3f}", f"{measured:.3f}", f"{predicted / measured:.2f}"
        print(f"| {' | '.join(cells)} |", flush=True)
    return hits, scale


def main(argv=None):
    parser = model_commands.parser_for("predicted_time", __doc__, zoo.SIZES)
    parser.add_argument("--devices", nargs="+", choices=DEVICES, default=list(DEVICES))
    arguments = parser.parse_args(argv)
    models = model_commands.chosen(parser, arguments.models, zoo.SIZES)
    print(
        "| device | model | predicted, s | measured, s | ratio |\n|---|---|---|---|---|", flush=True
    )
    verdicts = []
    for device in arguments.devices:
        os.environ["TF_ENABLE_ONEDNN_OPTS"] = DEVICES[device][0]
        hits, scale = model_commands.in_a_new_process(_print_rows, device, models)
        verdicts.append(
            f"{device}: {hits} of {len(models)} within {TOLERANCE:.0%}, scaled by {scale:.2f}."
        )
    print("", *verdicts, sep="\n")


if __name__ == "__main__":
    sys.exit(main())
