"""Draws the README's picture: the peak of a step against the length, stock beside `convert`."""

import argparse
import os
import pathlib

import keras

import tf_memsave as ms
from benchmarks import model_commands, peak
from benchmarks.workloads import models

LENGTHS = (512, 1024, 2048, 4096)
_BATCH, _UNITS = 16, 128
_COLOURS = {"stock Keras": "#c4314b", "with ms.convert": "#0b6bcb"}


def peaks_in_mib(lengths, converts):
    """Needs a process that was started with `peak.EAGER_RELEASE_ENVIRONMENT`."""
    return [_peak(length, converts) / 2**20 for length in lengths]


def _peak(length, converts):
    keras.utils.set_random_seed(0)
    training = models.char_stack(_BATCH, length, _UNITS)
    model = ms.convert(training.model) if converts else training.model
    model.compile("sgd", **training.settings)
    model.train_on_batch(*training.batch)
    return peak.resident_growth(lambda: model.train_on_batch(*training.batch))


def picture(lengths, stock, converted):
    from matplotlib.figure import Figure  # The measuring processes draw nothing.

    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for (name, colour), peaks in zip(_COLOURS.items(), (stock, converted)):
        axes.plot(lengths, peaks, color=colour, marker="o")
        label, end = f"{name}\n{peaks[-1]:,.0f} MiB", (lengths[-1], peaks[-1])
        axes.annotate(label, end, (8, 3), textcoords="offset points", color=colour)
    axes.set_title(f"Character model with two LSTM({_UNITS}) layers, batch {_BATCH}")
    axes.set(xlabel="sequence length", ylabel="peak memory of a step, MiB")
    axes.set(xlim=(0, 1.28 * lengths[-1]), ylim=(0, 1.2 * max(*stock, *converted)))
    axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def main(argv=None):
    parser = argparse.ArgumentParser("python -m benchmarks.lengths", description=__doc__)
    parser.add_argument("lengths", nargs="*", type=int, default=LENGTHS, metavar="LENGTH")
    parser.add_argument("--output", type=pathlib.Path, default="benchmark-results/lengths.png")
    arguments = parser.parse_args(argv)
    lengths = sorted(arguments.lengths)
    os.environ.update(peak.EAGER_RELEASE_ENVIRONMENT, TF_ENABLE_ONEDNN_OPTS="1")
    sides = [model_commands.in_a_new_process(peaks_in_mib, lengths, on) for on in (False, True)]
    print("| length | stock, MiB | converted, MiB |\n|---|---|---|")
    for row in zip(lengths, *sides):
        print(f"| {' | '.join(f'{cell:,.0f}' for cell in row)} |")
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    picture(lengths, *sides).savefig(arguments.output, dpi=110)


if __name__ == "__main__":
    main()
