"""Renders a report as HTML. Names come from model files, so every one is escaped."""

import base64
import importlib.util
import io
import re
from collections.abc import Sequence
from html import escape

from tf_memsave._report import plots, tables
from tf_memsave._report.findings import Findings

# A notebook shows the fragment in a cell, so its layout follows its own width, not the window's.
_STYLE = """
.memsave { font: 14px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 0 auto; padding: 0.5rem;
  container-type: inline-size; overflow-wrap: anywhere; }
.memsave h2 { font-size: 1.4em; line-height: 1.3; margin: 0; }
.memsave h3 { font-size: 1.05em; margin: 1.6em 0 0.4em; }
.memsave p, .memsave ul { max-width: 48rem; margin: 0; }
.memsave .plots { display: flex; flex-wrap: wrap; gap: 1em; margin-top: 1.6em; }
.memsave img { flex: 1 1 20rem; min-width: 0; max-width: min(100%, 32rem); }
.memsave table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
.memsave tr { border-bottom: 1px solid #8884; }
.memsave th, .memsave td { padding: 0.2em 0.6em; text-align: left; vertical-align: top; }
.memsave .number { text-align: right; white-space: nowrap; }
.memsave .layers { width: 100%; table-layout: fixed; }
@container (min-width: 44rem) {
  .memsave .layers th:nth-child(1) { width: 6em; }
  .memsave .layers th:nth-child(2) { width: 4.5em; }
  .memsave .layers th:nth-child(3) { width: 30%; }
}
@container (width < 44rem) {
  .memsave .layers tr { display: grid; grid-template-columns: 5.6em 3fr 2fr; padding: 0.2em 0;
    grid-template-areas: "size layer source" "count op shape"; }
  .memsave .layers th, .memsave .layers td { padding: 0 0.4em; }
  .memsave .layers tr > :nth-child(1) { grid-area: size; white-space: normal; }
  .memsave .layers tr > :nth-child(2) { grid-area: count; opacity: 0.7; }
  .memsave .layers tr > :nth-child(3) { grid-area: layer; }
  .memsave .layers tr > :nth-child(4) { grid-area: op; opacity: 0.7; }
  .memsave .layers tr > :nth-child(5) { grid-area: shape; opacity: 0.7; }
  .memsave .layers tr > :nth-child(6) { grid-area: source; }
}
"""
# Between the parts of a path, a name, a shape, or the words of an op's name.
_PLACES_TO_WRAP = re.compile(r"(?<=[/_:])|(?<=\dx)|(?<=[a-z])(?=[A-Z][a-z])")


def document(report: Findings) -> str:
    return (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">\n"
        f"<title>{escape(tables.title(report))}</title>\n</head>\n"
        f"<body>\n{fragment(report)}\n</body>\n</html>\n"
    )


def fragment(report: Findings) -> str:
    parts = [
        f"<style>{_STYLE}</style>",
        f"<h2>{escape(tables.title(report))}</h2>",
        _table(tables.summary(report), "summary"),
        f"<h3>Advice</h3><p>{escape(report.advice)}</p>",
        _plots(report),
        *(_table(table, "layers") for table in tables.tensor_tables(report)),
    ]
    for heading, items in tables.lists(report):
        entries = "".join(f"<li>{escape(item)}</li>" for item in items)
        parts.append(f"<h3>{escape(heading)}</h3><ul>{entries}</ul>")
    return "\n".join(['<div class="memsave">', *parts, "</div>"])


def _table(table: tables.Table, kind: str) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        marks = [' class="number"' * (index in table.numeric) for index in range(len(cells))]
        inner = "".join(
            f"<{tag}{mark}>{_wrapping(cell)}</{tag}>" for mark, cell in zip(marks, cells)
        )
        return f"<tr>{inner}</tr>"

    rows = "\n".join([row("th", table.header), *(row("td", cells) for cells in table.rows)])
    return f'<h3>{escape(table.title)}</h3><table class="{kind}">\n{rows}\n</table>'


def _wrapping(name: str) -> str:
    return "<wbr>".join(map(escape, _PLACES_TO_WRAP.split(name)))


def _plots(report: Findings) -> str:
    if importlib.util.find_spec("matplotlib") is None:
        return f"<h3>Plots</h3><p>{escape(plots.NEEDS_MATPLOTLIB)}</p>"
    images = []
    for figure in plots.single_figures(report):
        drawing = io.BytesIO()
        figure.savefig(drawing, format="svg")
        source = "data:image/svg+xml;base64," + base64.b64encode(drawing.getvalue()).decode()
        images.append(f'<img alt="{figure.axes[0].get_title()}" src="{source}">')
    return f'<div class="plots">{"".join(images)}</div>'
