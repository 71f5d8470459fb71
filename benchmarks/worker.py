"""Takes measurements, each in a process of its own.

Reads one request a line, and forks for each. TensorFlow is imported once but never started here, so
every child starts its own runtime and heap without paying for the import again.
"""

import json
import math
import os
import pathlib
import pkgutil
import signal
import sys
import time
import traceback

import numpy as np

import tf_memsave as ms
from benchmarks import (
    peak,
    tensorflow_steps,  # noqa: F401  (imported before the fork)
)

_MIB = 2**20
_TIMEOUT_SECONDS = 1800
_TIMING_SECONDS = 3.0
_SLOW_STEP_SECONDS = 10.0


def take_figures(function, options, method, gradients_path):
    """Calls `function`, which returns a `Step` to measure by `method`, or figures of its own."""
    step = pkgutil.resolve_name(f"benchmarks.{function}")(**options)
    if isinstance(step, dict):
        return step
    if method == "measure":
        return {"mib": ms.measure(step.run).peak_bytes / _MIB}
    first_call_seconds, results = _timed(step.run)
    np.savez(gradients_path, *step.to_arrays(results))
    del results
    if method == "time":
        return {"seconds": _best_seconds(step.run), "first_call_seconds": first_call_seconds}
    mib = (step.gpu_peak() if step.gpu_peak else peak.resident_growth(step.run)) / _MIB
    return {"mib": mib, **step.memory_figures(mib)}


def _timed(run):
    start = time.perf_counter()
    results = run()
    return time.perf_counter() - start, results


def _best_seconds(run):
    times = [_timed(run)[0]]
    if times[0] < _SLOW_STEP_SECONDS:
        repeats = min(math.ceil(_TIMING_SECONDS / times[0]), 2000)
        times += [_timed(run)[0] for _ in range(max(repeats - 1, 1))]
    return min(times)


def _answer(request, reply_path):
    signal.alarm(_TIMEOUT_SECONDS)
    # If the machine runs out of memory, the kernel should end this process and no other.
    if (score := pathlib.Path("/proc/self/oom_score_adj")).exists():
        score.write_text("1000")
    try:
        reply = {"figures": take_figures(**request)}
    except ModuleNotFoundError as error:
        reply = {"error": f"{error.name} is not installed"}
    except Exception as error:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        summary = f"{type(error).__name__}: {lines[-1] if lines else ''}"[:160]
        reply = {"error": summary, "traceback": traceback.format_exc()}
    reply_path.write_text(json.dumps(reply))


def serve():
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Whatever a workload prints is no reply.
    for line in sys.stdin:
        request = json.loads(line)
        reply_path = pathlib.Path(request["gradients_path"]).with_suffix(".json")
        if (child := os.fork()) == 0:
            try:
                _answer(request, reply_path)
            finally:
                os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        causes = {-signal.SIGKILL: "killed, likely out of memory", -signal.SIGALRM: "timed out"}
        failure = json.dumps({"error": causes.get(status, f"crashed with status {status}")})
        print(reply_path.read_text() if reply_path.exists() else failure, file=replies, flush=True)


if __name__ == "__main__":
    serve()
