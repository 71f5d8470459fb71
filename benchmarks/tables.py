"""Spells results, as lines for the terminal and as Markdown tables."""

from benchmarks.results import GRADIENT_TOLERANCE, MAIN_FIGURE
from benchmarks.rows import KINDS


def line(key, kind, entry):
    """One measurement, on one line."""
    if "error" in entry:
        return f"{key:40} {kind}: {entry['error']}"
    figures = ", ".join(f"{name} {_number(value)}" for name, value in entry["figures"].items())
    parts = [figures, _ratio(kind, entry), _gradients([entry], "gradients ")]
    parts += map(_verdict, entry["verdicts"])
    return f"{key:40} " + " | ".join(filter(None, parts))


def machine(description):
    gpus = ", ".join(description["gpus"]) or "no GPU"
    versions = ", ".join(f"{name} {version}" for name, version in description["versions"].items())
    return f"{description['cores']} cores of {description['processor']}, {gpus}; {versions}."


def summary(rows):
    """The count of targets met, and a table of the missed ones."""
    verdicts = [(key, v) for key, row in rows.items() for v in _verdicts(row)]
    missed = [(k, v["target"], _number(v["value"])) for k, v in verdicts if v["met"] is False]
    text = score([verdict for _, verdict in verdicts])
    if missed:
        text += " These are missed:\n\n" + markdown(("row", "target", "measured"), missed)
    return text


def score(verdicts):
    outcomes = [verdict["met"] for verdict in verdicts]
    text = f"{outcomes.count(True)} of {len(outcomes)} targets are met."
    if unjudged := outcomes.count(None):
        text += f" {unjudged} could not be judged: a row to compare with failed or did not run."
    return text


def workloads(rows):
    """A heading and a table for each workload."""
    grouped = {}
    for key, row in rows.items():
        workload, name = key.split("/")
        baseline = (row["baseline"] or "").rpartition("/")[2]
        entries = [row[kind] for kind in KINDS if kind in row]
        cells = [name, baseline, *(_cell(kind, row.get(kind)) for kind in KINDS)]
        cells += [_gradients(entries), "; ".join(map(_verdict, _verdicts(row)))]
        grouped.setdefault(workload, []).append(cells)
    header = ("row", "baseline", "MiB", "seconds", "gradient error", "targets")
    return "\n\n".join(f"### {name}\n\n{markdown(header, body)}" for name, body in grouped.items())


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


def _cell(kind, entry):
    if entry is None or "error" in entry:
        return entry["error"] if entry else ""
    figures = entry["figures"]
    value = _number(figures.get(MAIN_FIGURE[kind], next(iter(figures.values()))))
    return f"{value} ({_ratio(kind, entry)})" if "ratio" in entry else value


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
    worst = max(errors)
    return label + (f"{worst:.0e}" if worst else "0") + " **wrong**" * (worst > GRADIENT_TOLERANCE)


def _number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
