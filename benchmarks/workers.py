"""Starts the worker processes, one for each environment and thread, and talks to them."""

import contextlib
import json
import os
import pathlib
import subprocess
import sys
import threading

import psutil

from benchmarks import peak

ROOT = pathlib.Path(__file__).parent.parent


class Workers(contextlib.AbstractContextManager):
    def __init__(self, verbose=False):
        self._stderr = None if verbose else subprocess.DEVNULL
        self._processes = {}
        self._closed = False

    def ask(self, row, kind, gradients_path):
        """The `kind` ("memory" or "time") of figures of `row`, or its error."""
        method = "measure" if row.by_measure else kind
        environment = {"TF_ENABLE_ONEDNN_OPTS": "0", **row.environment}
        if method == "memory" and row.eager_release:
            environment |= peak.EAGER_RELEASE_ENVIRONMENT
        request = {
            "function": row.function,
            "options": row.options,
            "method": method,
            "gradients_path": str(gradients_path),
        }
        worker = self._worker(environment)
        print(json.dumps(request), file=worker.stdin, flush=True)
        if reply := worker.stdout.readline():
            return json.loads(reply)
        raise RuntimeError("A worker process ended. Run with --verbose to see its output.")

    def _worker(self, environment):
        if self._closed:
            raise RuntimeError("The run was interrupted.")
        key = (threading.get_ident(), *sorted(environment.items()))
        if key not in self._processes:
            inherited = {k: v for k, v in os.environ.items() if not k.startswith("MALLOC_")}
            self._processes[key] = psutil.Popen(
                [sys.executable, "-m", "benchmarks.worker"],
                cwd=ROOT,
                env=inherited | environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                text=True,
            )
        return self._processes[key]

    def __exit__(self, *exception):
        self._closed = True
        for worker in list(self._processes.values()):
            with worker, contextlib.suppress(psutil.NoSuchProcess):
                for process in (*worker.children(), worker):
                    process.kill()
