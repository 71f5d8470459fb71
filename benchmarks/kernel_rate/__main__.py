"""Times the native kernel in turns with a loop of bare multiply-adds, for AVX2 and AVX-512.

python -m benchmarks.kernel_rate
python -m benchmarks.kernel_rate --cell GRU --batch 64 --steps 8

Only the flops of a span's matrix products count. Its time includes the activations and the packing.
"""

import argparse
import concurrent.futures
import ctypes
import functools
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

import keras
import tensorflow as tf

from tf_memsave._kernels.cells import keras_cells
from tf_memsave._kernels.native import library, ops
from tf_memsave._loops.kernel import Span

_TURN_FLOPS, _MOST_REPEATS = 5e9, 200
_PEAK_ROUNDS = 5_000_000


def parse_arguments(argv):
    parser = argparse.ArgumentParser(
        "python -m benchmarks.kernel_rate",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("--cell", choices=("LSTM", "GRU", "SimpleRNN"), default="LSTM")
    sizes = {"batch": 32, "steps": 16, "features": 256, "units": 256, "turns": 15}
    for name, default in (sizes | {"threads": library.threads()}).items():
        parser.add_argument(f"--{name}", type=_positive, default=default, help=f"default {default}")
    return parser.parse_args(argv)


def _positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def compile_peak(folder):
    source, built = pathlib.Path(__file__).with_name("peak.c"), pathlib.Path(folder, "peak.so")
    compiler = os.environ.get("CC", "cc")
    subprocess.run([compiler, "-O2", "-shared", "-fPIC", source, "-o", built], check=True)
    return ctypes.CDLL(str(built))


def peak_work(loop, pool, threads):
    """Each of these functions does some work, and returns its flops."""
    loop.argtypes, loop.restype = [ctypes.c_long], ctypes.c_double
    return lambda: sum(pool.map(loop, [_PEAK_ROUNDS] * threads))


def kernel_work(arguments, instructions):
    """The forward and the backward pass of one span, each repeated in a graph."""
    batch, steps, units = arguments.batch, arguments.steps, arguments.units
    cell = getattr(keras.layers, f"{arguments.cell}Cell")(units)
    cell.build((batch, arguments.features))
    [config], weights = keras_cells.configs_of(cell, False), keras_cells.constants_of(cell, False)
    span = Span([tf.random.normal([steps, batch, arguments.features])], steps, None)
    first = [tf.random.normal([batch, units])] * config.kind.states
    how = {"instructions": instructions, "threads": arguments.threads}
    _, hs, saved = ops.forward(config, weights, first, span, True, **how)
    flops = 2 * batch * steps * (weights[0].shape.num_elements() + weights[1].shape.num_elements())

    def forward(state):
        return ops.forward(config, weights, state, span, True, **how)[0]

    def backward(d_state):
        reserve = [first[0], hs, *saved]
        return ops.backward(config, weights, span, reserve, d_state, hs, True, True, **how)[0]

    def repeated(run, flops):
        count = min(max(round(_TURN_FLOPS / flops), 1), _MOST_REPEATS)
        loop = functools.partial(tf.while_loop, lambda _: True, lambda state: [run(state)], [first])
        function = tf.function(lambda: loop(maximum_iterations=count), autograph=False)
        return lambda: function() and count * flops

    return {"forward": repeated(forward, flops), "backward": repeated(backward, 2 * flops)}


def rates_in_turns(works, turns):
    """For each work, its flops a second in each turn."""
    rates = {name: [] for name in works}
    for _ in range(1 + turns):
        for name, work in works.items():
            start = time.perf_counter()
            rates[name].append(work() / (time.perf_counter() - start))
    return {name: own[1:] for name, own in rates.items()}  # The first turn traces.


def main(argv=None):
    arguments = parse_arguments(argv)
    if isinstance(native := library.load(), str):
        return f"There is nothing to measure: {native}."
    names = [name for name in ("avx2", "avx512") if name in native.instruction_sets]
    if not names:
        return "There is nothing to measure: this processor has neither AVX2 nor AVX-512."
    print(
        f"| GFLOP/s on {arguments.threads} threads | peak | forward | backward |\n|---|---|---|---|"
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        concurrent.futures.ThreadPoolExecutor(arguments.threads) as pool,
        tf.device("CPU"),
    ):
        loops = compile_peak(folder)
        for name in names:
            works = {"peak": peak_work(loops[name], pool, arguments.threads)}
            peak, *passes = rates_in_turns(
                works | kernel_work(arguments, name), arguments.turns
            ).values()
            cells = [f"{statistics.median(peak) / 1e9:.0f}"]
            for rates in passes:
                share = statistics.median(a / b for a, b in zip(rates, peak))
                cells.append(f"{statistics.median(rates) / 1e9:.0f} ({share:.0%})")
            print(f"| {name} | {' | '.join(cells)} |")
    return None


if __name__ == "__main__":
    sys.exit(main())
