"""Sets a job with tf_memsave beside the same job with stock Keras."""

import math
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor


def peak_of_process():
    """The most bytes that this process has held so far."""
    if sys.platform == "win32":
        return math.nan
    import resource  # Windows has no such module.

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def in_a_new_process(job, *arguments):
    """A process keeps much of the memory that it has freed, so each job needs its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(job, *arguments).result()


def table(outcomes):
    """A table with a column for each job, and the losses at the steps that all of them took."""
    jobs = outcomes.values()
    shared = min(len(job.losses) for job in jobs)
    rows = {
        "": list(outcomes),
        "Growth of the process": [f"{job.growth / 2**20:,.0f} MiB" for job in jobs],
        "First step, with tracing": [f"{job.first_seconds:.1f} s" for job in jobs],
        "Each later step": [f"{job.seconds:.2f} s" for job in jobs],
        **{f"Loss at step {n}": [f"{job.losses[n - 1]:.4f}" for job in jobs] for n in (1, shared)},
    }
    return "\n".join(
        f"{title:24}" + "".join(f"{cell:>14}" for cell in cells) for title, cells in rows.items()
    )
