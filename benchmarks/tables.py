"""Spells results, as lines for the terminal and as Markdown tables."""

from benchmarks.results import MAIN_FIGURE
from benchmarks.rows import KINDS


def line(key, kind, entry):
    """One measurement, on one line."""
    if "error" in entry:
        return f"{key:40} {kind}: {entry['error']}"
    figures = [f"{name} {_number(x)}" for name, x in entry["figures"].items() if name != "turns"]
    parts = [", ".join(figures), _ratio(kind, entry), _gradients([entry], "gradients ")]
    parts += map(_verdict, entry["verdicts"])
    return f"{key:40} " + " | ".join(filter(None, parts))


def machine(description):
    gpus = ", ".join(description["gpus"]) or "no GPU"
    versions = ", ".join(f"{name} {version}" for name, version in description["versions"].items())
    return f"{description['cores']} cores of {description['processor']}, {gpus}; {versions}."


def comparison(rows):
    """A table of our rows and one of the peers', each figure after its baseline's."""
    header = ("peak MiB", "seconds a step", "resting MiB", "first call, s", "gradient error")
    bodies = {"tf_memsave": [], "peers": []}
    for key, row in rows.items():
        entries = [row[kind] for kind in KINDS if "ratio" in row.get(kind, {})]
        if entries and not key.endswith("-by-measure"):
            baseline = rows.get(row["baseline"], {})
            cells = [key, *(_main_cell(kind, row.get(kind, {})) for kind in KINDS)]
            cells.append(_pair(baseline, row, "memory", "resting_mib"))
            cells.append(_pair(baseline, row, "time", "first_call_seconds"))
            bodies["peers" if row["peer"] else "tf_memsave"].append([*cells, _gradients(entries)])
    parts = [markdown((title, *header), body) for title, body in bodies.items() if body]
    return "\n\n".join(["Each cell gives the stock figure, and then the row's.", *parts])


def summary(rows):
    """The count of targets met, and tables of the missed ones and of the rows that failed."""
    verdicts = [(key, v) for key, row in rows.items() for v in _verdicts(row)]
    missed = [(k, v["target"], _number(v["value"])) for k, v in verdicts if v["met"] is False]
    text = "### Targets\n\n" + score([verdict for _, verdict in verdicts])
    if missed:
        text += " These are missed:\n\n" + markdown(("row", "target", "measured"), missed)
    errors = {
        key: row[kind]["error"]
        for key, row in rows.items()
        for kind in KINDS
        if "error" in row.get(kind, {})
    }
    if errors:
        text += "\n\nThese rows failed:\n\n" + markdown(("row", "error"), errors.items())
    return text


def score(verdicts):
    outcomes = [verdict["met"] for verdict in verdicts]
    text = f"{outcomes.count(True)} of {len(outcomes)} targets are met."
    if unjudged := outcomes.count(None):
        text += f" {unjudged} could not be judged: a row to compare with failed or did not run."
    return text


def limits(cases):
    header = ("row", "cap", "longest that trained", "its peak, MiB", "shortest that failed")
    body = [
        (
            *(key, case["cap"], f"{case['trained']:,}", _number(case["peak_mib"])),
            f"{case['failed']:,}" if case["failed"] else "none tried failed",
        )
        for key, case in cases.items()
    ]
    return f"### Longest sequence under a memory cap\n\n{markdown(header, body)}"


def markdown(header, body):
    lines = [header, ["---"] * len(header), *body]
    return "\n".join(
        "| " + " | ".join(str(cell).replace("|", "/") for cell in cells) + " |" for cells in lines
    )


def _verdicts(row):
    return [verdict for kind in KINDS for verdict in row.get(kind, {}).get("verdicts", [])]


def _verdict(verdict):
    if verdict["met"] is None:
        return f"{verdict['target']}: **not judged**"
    outcome = "met" if verdict["met"] else "**missed**"
    return f"{verdict['target']}: {outcome} ({_number(verdict['value'])})"


def _main_cell(kind, entry):
    if "ratio" not in entry:
        return ""
    value = entry["figures"][MAIN_FIGURE[kind]]
    return f"{_number(entry['baseline'])} → {_number(value)} ({_ratio(kind, entry)})"


def _pair(baseline, row, kind, figure):
    values = [side.get(kind, {}).get("figures", {}).get(figure) for side in (baseline, row)]
    return "" if None in values else " → ".join(map(_number, values))


def _ratio(kind, entry):
    if "ratio" not in entry:
        return ""
    if kind == "memory" and 0 < entry["ratio"] < 0.8:
        return f"{_number(1 / entry['ratio'])}x less"
    return f"{entry['ratio']:.2f}x"


def _gradients(entries, label=""):
    errors = [entry["gradient_error"] for entry in entries if "gradient_error" in entry]
    if not errors:
        return f"{label}**unchecked**" * any("gradients_unchecked" in entry for entry in entries)
    worst, is_wrong = max(errors), any("gradients_wrong" in entry for entry in entries)
    return label + (f"{worst:.0e}" if worst else "0") + " **wrong**" * is_wrong


def _number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
