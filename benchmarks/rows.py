"""A row of the benchmark: one way to run one workload."""

import dataclasses
import fnmatch

from benchmarks.targets import MEASURED, PREDICTED, Target

KINDS = ("memory", "time")
MEMORY, TIME = ("memory",), ("time",)


@dataclasses.dataclass(frozen=True)
class Row:
    """What to run, and what to hold it against.

    Attributes:
        key: "workload/name".
        options: The arguments of `function`.
        baseline: The key of the row that gives the ratios and the reference gradients.
        function: A "module:function" of this package that returns a `Step`, or figures.
        kinds: Which of memory and time are taken.
        slow: Runs only with --all, or for a pattern that names nothing quicker.
        peer: Another tool's row, whose failure is no failure of ours.
        by_measure: Memory is taken by `tf_memsave.measure` instead of the reference method.
        tolerance: The largest relative error that its gradients may have.
        eager_release: Memory is taken with the allocator settings of the reference method.
    """

    key: str
    options: dict
    baseline: str | None = None
    targets: tuple[Target, ...] = ()
    function: str = "tensorflow_steps:build"
    kinds: tuple[str, ...] = KINDS
    environment: dict = dataclasses.field(default_factory=dict)
    slow: bool = False
    peer: bool = False
    by_measure: bool = False
    eager_release: bool = True
    tolerance: float = 2e-3


class Workload:
    """Collects the rows of one model. Names of baselines are those of its earlier rows."""

    def __init__(self, name, model, **shared):
        self.name, self._shared = name, {"model": model, **shared}
        self.rows = []

    def stock(self, name="stock", *targets, baseline=None, **settings):
        self._add(name, baseline, targets, settings | {"peer": True})

    def ours(self, name, *targets, baseline="stock", **settings):
        self._add(name, baseline, targets, settings | {"variant": "ours"})

    def decorated(self, name, *targets, baseline="stock", options=None, **settings):
        settings |= {"decorator": options or {}, "predict": PREDICTED in targets}
        self._add(name, baseline, targets, settings)

    def converted(self, name, *targets, baseline="stock", options=None, **settings):
        self._add(name, baseline, targets, settings | {"convert": options or {}})

    def peer(self, name, function, baseline="stock", **settings):
        """A row on another framework, which shares only the number of steps."""
        fields, options = _split(settings)
        options.setdefault("steps", self._shared["steps"])
        key, function = self.key(name), f"peer_steps:{function}"
        self.rows.append(Row(key, options, self.key(baseline), (), function, peer=True, **fields))

    def measured(self, name):
        """Takes the memory of row `name` again, with `tf_memsave.measure`."""
        row = next(row for row in self.rows if row.key == self.key(name))
        changes = {"baseline": row.key, "targets": (MEASURED,), "kinds": MEMORY, "peer": False}
        key = f"{row.key}-by-measure"
        self.rows.append(dataclasses.replace(row, key=key, by_measure=True, slow=True, **changes))

    def key(self, name):
        return name and f"{self.name}/{name}"

    def _add(self, name, baseline, targets, settings):
        fields, options = _split(self._shared | settings)
        self.rows.append(Row(self.key(name), options, self.key(baseline), targets, **fields))


def _split(settings):
    """The settings that are fields of a `Row`, and the rest."""
    names = {field.name for field in dataclasses.fields(Row)}
    fields = {name: value for name, value in settings.items() if name in names}
    return fields, {name: value for name, value in settings.items() if name not in names}


def select(rows, patterns, *, with_slow=False, with_baselines=True):
    """The rows that match any of `patterns`, each a workload or a glob of keys, in their order."""
    keys = set()
    for pattern in patterns or ["*"]:
        glob = pattern if "/" in pattern else f"{pattern}/*"
        matches = [row for row in rows if fnmatch.fnmatchcase(row.key, glob)]
        if not matches:
            raise ValueError(f"No row matches {pattern!r}. --list prints the rows.")
        quick = [row for row in matches if with_slow or not row.slow]
        keys |= {row.key for row in quick or matches}
    if with_baselines:
        keys |= {row.baseline for row in rows if row.key in keys}
    return [row for row in rows if row.key in keys]
