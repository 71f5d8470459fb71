"""A converted model's step under a budget, with the figures that the budget is judged by."""

import keras

from benchmarks import tensorflow_steps
from benchmarks.workloads import models, zoo
from tf_memsave._schedule.budget import parse_budget
from tf_memsave._trace import tracing

_MIB = 2**20


def build(model, convert=None, xla=False, **options):
    """`train_on_batch` of a model of the zoo, or failing that of `benchmarks.workloads.models`.

    Args:
        model: Its name.
        convert: The options of `convert`, or None for the stock model. The budget is a size, or
            "smallest" for the one that a refusal names.
        xla: Whether to compile with `jit_compile=True`.
        **options: For a model that is not of the zoo.
    """

    def make_training():
        keras.utils.set_random_seed(0)
        return zoo.training(model) if model in zoo.SIZES else getattr(models, model)(**options)

    if convert is None:
        return tensorflow_steps.training_step(make_training(), xla=xla)
    if convert["memory_budget"] == "smallest":
        refused = tensorflow_steps.training_step(
            make_training(), convert | {"memory_budget": 1}, xla
        )
        convert = convert | {"memory_budget": tensorflow_steps.budget_named_by(refused.run)}
    training = make_training()
    traces = watch_traces(training.model)
    step = tensorflow_steps.training_step(training, convert, xla)
    step.memory_figures = lambda peak_mib: {
        "budget_mib": parse_budget(convert["memory_budget"]).size / _MIB,
        "predicted_mib": _predicted_peak(traces[-1]) / _MIB,
    }
    return step


def _predicted_peak(trace):
    return trace.compiled_peak or max(outcome.plan.peak for outcome in trace.outcomes)


def watch_traces(model):
    """The list that the step's traces will join. `inspect` would plan and compile it all again."""
    traces, step = [], model.train_step

    def train_step(data):
        traces[:] = [tracing.current()]
        return step(data)

    model.train_step = train_step
    return traces
