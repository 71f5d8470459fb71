"""Lays a report out as tables, for the terminal and the page alike."""

import re
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from tf_memsave._report.facts import TensorGroup
from tf_memsave._report.findings import Findings
from tf_memsave._report.holdings import shape_text
from tf_memsave._schedule.budget import format_size

_LISTED = 8
_NUMBER = re.compile(r"_?\d+")
_TEXT_WIDTH, _CELL_WIDTH = 100, 44


class Table(NamedTuple):
    """`numeric` are the columns that are set flush right."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[int] = ()


def title(report: Findings) -> str:
    batch = "" if report.batch_size is None else f" at batch {report.batch_size:,}"
    budget = "" if report.budget_text is None else f", {report.budget_text}"
    return f"{report.name}{batch}, checkpoints={report.checkpoints!r}{budget}"


def summary(report: Findings) -> Table:
    def both(size: int) -> list[str]:
        return [format_size(size)] * 2

    peaks = report.peak_bytes_before, report.peak_bytes_after
    resting = report.weights_bytes + report.optimizer_bytes
    rows = [
        ["Peak of the step", *map(format_size, peaks)],
        ["Weights", *both(report.weights_bytes)],
        ["Optimizer state", *both(report.optimizer_bytes)],
        ["Total", *(format_size(peak + resting) for peak in peaks)],
        ["Extra compute", "", f"{report.extra_compute:.0%}"],
    ]
    if report.budget_bytes is not None:
        batches = report.largest_batch_before, report.largest_batch_after
        label = f"Largest batch in {format_size(report.budget_bytes)}"
        rows.append([label, *("unknown" if size is None else f"{size:,}" for size in batches)])
    return Table("Predicted memory", ["", "plain", "checkpointed"], rows, numeric=(1, 2))


def tensor_tables(report: Findings) -> list[Table]:
    titled = [
        ("Alive at the checkpointed peak", report.largest_after),
        ("Alive at the plain peak", report.largest),
        ("Kept for the backward pass", report.kept),
    ]
    tables = [_layer_table(heading, groups) for heading, groups in titled if groups]
    rows = [
        [f"{c.count} of {c.size}", str(c.axis), c.layer, c.op, shape_text(c.shape), c.source]
        for c in report.chunks
    ]
    header = ["chunks", "axis", "layer", "op", "shape", "source"]
    tables += [Table("Computed in chunks", header, rows, numeric=(0, 1))] * bool(rows)
    ends = dict.fromkeys(end for chunks in report.chunks for end in chunks.ends)
    rows = [[end.layer, end.op, end.reason, end.source] for end in ends][:_LISTED]
    tables += [Table("Chunks end at", ["layer", "op", "because", "source"], rows, ())] * bool(rows)
    if any(row[-1] for table in tables for row in table.rows):
        return tables
    # A model from a file has no source lines.
    return [t._replace(header=t.header[:-1], rows=[row[:-1] for row in t.rows]) for t in tables]


def _layer_table(heading: str, groups: Sequence[TensorGroup]) -> Table:
    def amounts(own: Sequence[TensorGroup]) -> list[str]:
        return [format_size(_bytes(own)), str(sum(group.count for group in own))]

    layers = _by_layer(groups)
    rows = [
        [*amounts(own), _names(own), own[0].op, shape_text(own[0].shape), own[0].source]
        for own in layers[:_LISTED]
    ]
    if rest := [group for own in layers[_LISTED:] for group in own]:
        rows.append([*amounts(rest), "others", "", "", ""])
    header = ["size", "tensors", "layer", "largest", "shape", "source"]
    return Table(heading, header, rows, numeric=(0, 1))


def _by_layer(groups: Sequence[TensorGroup]) -> list[list[TensorGroup]]:
    """One list for each layer, or for layers that differ only in their numbers; largest first."""
    layers: dict[str, list[TensorGroup]] = {}
    for group in groups:  # Outside all layers, a line of code counts as one.
        layers.setdefault(group.layer or group.source or group.op, []).append(group)
    alike: dict[tuple, list[TensorGroup]] = {}
    for name, own in layers.items():
        largest = max(own, key=lambda group: group.bytes / group.count)
        kind = _NUMBER.sub("", name) if largest.layer else name
        alike.setdefault((kind, largest.shape), []).extend(own)
    for own in alike.values():
        own.sort(key=lambda group: -group.bytes / group.count)
    return sorted(alike.values(), key=_bytes, reverse=True)


def _bytes(groups: Sequence[TensorGroup]) -> int:
    return sum(group.bytes for group in groups)


def _names(groups: Sequence[TensorGroup]) -> str:
    def by_number(name: str) -> list[int]:
        return [int(digits[:18]) for digits in re.findall(r"\d+", name)]

    names = sorted({group.layer for group in groups}, key=by_number)
    if len(names) == 1:
        return names[0]
    count = f"({len(names)} layers)"
    text = ", ".join(names) if len(names) == 2 else f"{names[0]} ... {names[-1]} {count}"
    return text if len(text) <= _CELL_WIDTH else f"{_NUMBER.sub('*', names[-1])} {count}"


def lists(report: Findings) -> list[tuple[str, list[str]]]:
    kernel = [f"Built-in cells on a CPU: {report.cpu_kernel}"] if report.loops else []
    titled = [("Checkpointed loops", [*report.loops, *kernel]), ("Not handled", report.unhandled)]
    return [(heading, items) for heading, items in titled if items]


def as_text(report: Findings) -> str:
    sections = [printable(title(report))]
    indented = textwrap.TextWrapper(_TEXT_WIDTH, initial_indent="  ", subsequent_indent="  ")
    sections += _table_text(summary(report)), f"Advice\n{indented.fill(printable(report.advice))}"
    sections += map(_table_text, tensor_tables(report))
    for heading, items in lists(report):
        wrapper = textwrap.TextWrapper(_TEXT_WIDTH, initial_indent="- ", subsequent_indent="  ")
        sections.append("\n".join([heading, *(wrapper.fill(printable(item)) for item in items)]))
    return "\n\n".join(sections)


def _table_text(table: Table) -> str:
    rows = [[_shortened(printable(cell)) for cell in row] for row in [table.header, *table.rows]]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [
        "  ".join(
            cell.rjust(width) if index in table.numeric else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths))
        )
        for row in rows
    ]
    return "\n".join([table.title, *(f"  {line}".rstrip() for line in lines)])


def _shortened(cell: str) -> str:
    """A long name must not push the columns after it off the screen."""
    half = (_CELL_WIDTH - len("...")) // 2
    return cell if len(cell) <= _CELL_WIDTH else f"{cell[:half]}...{cell[-half:]}"


def printable(text: str) -> str:
    """A name from a model file must not be able to steer the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
