"""The sweep of budgets: how it judges, and a few of its cases on real processes."""

import contextlib
import json
import sys
import types

import pytest

from benchmarks import budgets, results
from tf_memsave._schedule.budget import parse_budget


class _Processes:
    """Stands for the workers of a model that takes 400 MiB, and 12 MiB under its smallest plan."""

    def __init__(self, overshoot=1.0, seconds=lambda budget_mib: 1 / budget_mib):
        self._overshoot, self._seconds = overshoot, seconds

    def ask(self, row, kind, gradients_path):
        if "convert" not in row.options:
            return {"figures": {"mib": 400}}
        budget = self._budget_mib(row)
        figures = {"mib": self._overshoot * budget, "budget_mib": budget, "predicted_mib": budget}
        return {"figures": figures}

    def start(self, row, kind, gradients_path):
        figures = {"first_call_seconds": 1, "seconds": self._seconds(self._budget_mib(row))}
        return contextlib.nullcontext(types.SimpleNamespace(ask=lambda: {"figures": figures}))

    def _budget_mib(self, row):
        given = row.options["convert"]["memory_budget"]
        return 12 if given == "smallest" else parse_budget(given).size / 2**20


def _missed(path):
    return [
        (key, verdict["target"])
        for key, row in json.loads(path.read_text())["rows"].items()
        for kind in ("memory", "time")
        for verdict in row.get(kind, {}).get("verdicts", [])
        if not verdict["met"]
    ]


def _sweep(processes, folder):
    sweep = budgets.Sweep(processes, results.Results(folder / "out.json"), folder)
    sweep.take_time(sweep.take_memory("unet", xla=True))
    return folder / "out.json"


def test_the_budgets_run_from_the_smallest_to_three_quarters(tmp_path):
    path = _sweep(_Processes(), tmp_path)
    rows = json.loads(path.read_text())["rows"]
    found = {key: row["memory"]["figures"].get("budget_mib") for key, row in rows.items()}
    expected = {"stock": None, "smallest": 12, "middle": 60, "75%": 300}
    assert found == {f"unet-xla/{name}": mib for name, mib in expected.items()}
    assert not _missed(path)


def test_only_the_smallest_is_tried_where_it_saves_little():
    assert not budgets.larger_budgets(smallest_mib=70, stock_mib=100)


def test_four_mib_excuse_a_small_budget_but_not_a_large_one(tmp_path):
    missed = _missed(_sweep(_Processes(overshoot=1.1), tmp_path))
    assert missed == [("unet-xla/75%", "within the budget plus 5% and 4 MiB")]


def test_a_larger_budget_that_is_slower_is_missed(tmp_path):
    missed = _missed(_sweep(_Processes(seconds=lambda mib: 1 + (mib == 60)), tmp_path))
    assert missed == [("unet-xla/middle", "at most 1.1x the time of unet-xla/smallest")]


def test_an_unknown_model_is_refused_with_the_choices(capsys):
    with pytest.raises(SystemExit):
        budgets.main(["u-net"])
    assert "no model 'u-net'. Choose among unet" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads memory from /proc.")
@pytest.mark.parametrize("xla", ["no", "yes"])
def test_real_budgets_are_held_and_predicted(xla, tmp_path):
    """Convolutions fit in so few MiB that the heap's gaps are over 15% of their peak."""
    path = tmp_path / "out.json"
    assert budgets.main(["lora", "--xla", xla, "--only", "memory", "--output", str(path)]) is None
    assert len(json.loads(path.read_text())["rows"]) == 4
    assert not _missed(path)
