"""Plots memory over a step, and the trade of memory against compute."""

from typing import Any

import numpy as np

from tf_memsave._report.findings import Findings

NEEDS_MATPLOTLIB = 'The plots need matplotlib. Install it with: pip install "tf_memsave[plot]"'
_MIB = 2**20
_PLAIN, _CHECKPOINTED, _BUDGET = "#8a8f98", "#1667c1", "#c2410c"


def figure(report: Findings) -> Any:
    result = _blank(width=10)
    over_time, against_compute = result.subplots(1, 2, sharey=True)
    _plot_both(over_time, against_compute, report)
    return result


def single_figures(report: Findings) -> list[Any]:
    """One for each plot, so that a narrow page can put one below the other."""
    figures = [_blank(width=5), _blank(width=5)]
    over_time, against_compute = (own.subplots() for own in figures)
    _plot_both(over_time, against_compute, report)
    against_compute.set(ylabel="MiB", ylim=over_time.get_ylim())
    return figures


def _blank(width: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError(NEEDS_MATPLOTLIB) from error
    return Figure(figsize=(width, 3.6), layout="constrained")


def _plot_both(over_time: Any, against_compute: Any, report: Findings) -> None:
    _plot_timelines(over_time, report)
    _plot_trade_off(against_compute, report)
    # A far larger budget, as "auto" may come to, would flatten the curves.
    budget = report.budget_bytes or 0
    for axes in (over_time, against_compute):
        if 0 < budget < 2 * report.peak_bytes_before:
            axes.axhline(budget / _MIB, color=_BUDGET, linestyle="--", label="budget")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)
        axes.legend(frameon=False)
    over_time.set_ylim(bottom=0)


def _plot_timelines(axes: Any, report: Findings) -> None:
    for label, levels, color in (
        ("plain", report.timeline_before, _PLAIN),
        ("checkpointed", report.timeline_after, _CHECKPOINTED),
    ):
        progress, mib = np.linspace(0, 100, len(levels)), np.divide(levels, _MIB)
        axes.plot(progress, mib, color=color, label=label, linewidth=1.2)
        axes.fill_between(progress, mib, color=color, alpha=0.12)
    axes.set(title="Memory over the step", xlabel="work done (%)", ylabel="MiB", xlim=(0, 100))


def _plot_trade_off(axes: Any, report: Findings) -> None:
    compute = [100 * point.extra_compute for point in report.trade_off]
    peaks = [point.peak_bytes / _MIB for point in report.trade_off]
    axes.plot(compute, peaks, ".-", color=_CHECKPOINTED, linewidth=1.2, label="other budgets")
    axes.plot(0, report.peak_bytes_before / _MIB, "s", color=_PLAIN, label="plain")
    chosen = 100 * report.extra_compute, report.peak_bytes_after / _MIB
    axes.plot(*chosen, "*", color=_CHECKPOINTED, markersize=14, label="this plan")
    axes.set(title="Peak memory against compute", xlabel="extra compute (%)")
