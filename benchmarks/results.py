"""Judges measurements against those of the same run, and keeps them in a JSON file."""

import datetime
import importlib.metadata
import json
import os
import pathlib
import platform

import numpy as np
import tensorflow as tf

from benchmarks.targets import ratio, time_ratio

DEFAULT_PATH = "benchmark-results/benchmarks.json"
MAIN_FIGURE = {"memory": "mib", "time": "seconds"}


class Results:
    """The contents of a results file. A new measurement replaces only its own row and kind."""

    def __init__(self, path):
        self._path = pathlib.Path(path)
        self.data = {"rows": {}}
        if self._path.exists():
            try:
                self.data = json.loads(self._path.read_text())
                self.data["rows"].keys()
            except (ValueError, KeyError, TypeError, AttributeError):
                raise ValueError(f"{path} holds no results. Choose another --output.") from None

    def adopt(self, machine):
        """Names the machine of the figures. False if those so far are from another."""
        earlier = self.data.get("machine", machine)
        # A peer may be installed for one run only.
        versions = earlier["versions"] | machine["versions"]
        merged = earlier | {"versions": machine["versions"] | earlier["versions"]}
        if merged != machine | {"versions": versions}:
            return False
        self.data["machine"] = merged
        return True

    def record(self, row, kind, entry):
        stored = self.data["rows"].setdefault(row.key, {})
        stored |= {"options": row.options, "baseline": row.baseline, "peer": row.peer, kind: entry}
        self.save()

    def save(self):
        self._path.parent.mkdir(parents=True, exist_ok=True)
        draft = self._path.with_suffix(".partial")
        draft.write_text(json.dumps(self.data, indent=1) + "\n")
        draft.replace(self._path)


class Judge:
    """Sets each reply beside the earlier ones of one kind in one run."""

    def __init__(self, kind):
        self._kind, self._figures, self._gradients = kind, {}, {}

    def entry(self, row, reply, gradients_path):
        entry = {"date": datetime.date.today().isoformat()}
        if "error" in reply:
            return entry | {"error": reply["error"]}
        figures = self._figures[row.key] = entry["figures"] = reply["figures"]
        baseline, main = self._figures.get(row.baseline), MAIN_FIGURE[self._kind]
        if baseline:
            entry["baseline"] = baseline[main]
            if self._kind == "time":
                entry["ratio"] = time_ratio(figures, baseline)
            else:
                entry["ratio"] = ratio(figures[main], baseline[main])
        if gradients_path.exists():
            self._gradients[row.key] = gradients_path
            if reference := self._gradients.get(row.baseline):
                entry["gradient_error"] = gradient_error(_load(gradients_path), _load(reference))
                if entry["gradient_error"] > row.tolerance:
                    entry["gradients_wrong"] = True
        if row.baseline and not row.by_measure and "gradient_error" not in entry:
            entry["gradients_unchecked"] = True
        others = self._figures | {"baseline": baseline}
        verdicts = [t.judge(figures, others) for t in row.targets if t.kind == self._kind]
        return entry | {"verdicts": verdicts}


def gradient_error(arrays, reference):
    """The largest relative error among the loss, which comes first, and the gradients."""
    if [array.size for array in arrays] != [array.size for array in reference]:
        return float("inf")
    norms = np.array([np.linalg.norm(array) for array in reference])
    # A gradient that is zero in exact arithmetic, as of a bias before a normalisation, is noise.
    norms[1:] = np.maximum(norms[1:], 1e-3 * norms[1:].max())
    errors = [np.linalg.norm(a.ravel() - b.ravel()) for a, b in zip(arrays, reference)]
    return float(np.nan_to_num(np.max(errors / norms), nan=np.inf, posinf=np.inf))


def is_broken(entry):
    return "error" in entry or "gradients_wrong" in entry


def describe_machine():
    cpu_info = pathlib.Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in cpu_info if line.startswith("model name")]
    installed = {
        package.name.lower(): package.version for package in importlib.metadata.distributions()
    }
    packages = ("tensorflow", "keras", "tensorflow-probability", "torch", "jax", "equinox")
    return {
        "processor": names[0] if names else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "gpus": [
            tf.config.experimental.get_device_details(gpu).get("device_name", gpu.name)
            for gpu in tf.config.list_physical_devices("GPU")
        ],
        "method": "default settings, taking turns",
        "versions": {name: installed[name] for name in packages if name in installed},
    }


def _load(path):
    with np.load(path) as arrays:
        return list(arrays.values())
