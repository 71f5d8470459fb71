"""Reads a CSV file as values at evenly spaced, rising times, with NaN for those that it lacks."""

import io
import re

import pandas as pd

from examples import text_files

_MISSING = r"(?i)(|--?|\.|\?|#?n/?a|nan|none|null)\s*"
_DATE = r".*(\d[-/:]\d|\d\.\d\d?\.\d\d|[A-Za-z]{3}[- ]\d\d|Q\d)|(19|20)\d\d[01]\d(\d\d)?$"
_FORMATS = "ISO8601|%d/%m/%Y|%m/%d/%Y|%d.%m.%Y|%m.%d.%Y|%d-%b-%Y|%d %b %Y|%b %d, %Y|%b %Y|%Y%m"
_SKIP = "Leave out titles, units and totals with --skip_rows."


def read_series(path: str, **flags: str) -> pd.Series:
    text = text_files.read_text(path, flags.get("encoding"))
    table = _read_table(text, re.findall(r"\d+", flags.get("skip_rows", "")), flags.get("decimal"))
    dates = [name for name in table if table[name].dropna().str.match(_DATE).mean() > 0.5]
    named = table.filter(regex=r"(?i)^(year|month|week|day|date|time|timestamp|step|t)$").columns
    time = flags.get("time_column", [*dates, *named, "none" if table.shape[1] == 1 else None][0])
    numbers = [name for name in table if name != time and table[name].str.match(r"\W*\d").any()]
    value = flags.get("value_column", numbers[0] if len(numbers) == 1 else None)
    if value not in numbers or time not in [*table, "none"]:
        raise ValueError(f"Choose --value_column and --time_column from {list(table)}. {_SKIP}")
    marks = flags.get("decimal", ".|," if re.search(r'[\t;|]|"\W*[\d.]+,\d', text) else ".")
    cells = table.get(time, table.index.to_series().astype(str)).fillna("").str.strip()
    times = _read_column(cells, flags.get("date_format", _FORMATS if time in dates else marks))
    values = _read_column(table[value][~table[value].str.fullmatch(_MISSING, na=True)], marks)
    gaps = pd.to_numeric(times.sort_values().diff().dropna())
    steps = gaps / gaps[gaps <= 1.2 * gaps.quantile(0.25)].mean()  # Months differ in length.
    even = (steps - steps.round().clip(1, 20 * len(times))).abs() < 0.25
    _refuse(cells, ~even, "repeats a time or breaks their even spacing. Check --time_column")
    position = steps.round().cumsum().reindex(times.index, fill_value=0).astype(int)
    rows = pd.Series(times.index, index=position).reindex(range(position.max() + 1))
    return pd.Series(rows.map(values).array, rows.map(times).interpolate().array, float, value)


def _read_table(text: str, skipped: list[str], decimal: str | None) -> pd.DataFrame:
    rows = pd.Series(dict(enumerate(re.findall(r'(?:\B"[^"]*"\B|.)*\n', text + "\n"), start=1)))
    rows = rows[~rows.index.astype(str).isin(skipped) & ~rows.str.fullmatch(r'sep=.\s*|[\s,;|"]*')]
    bare = rows.str.replace(r'\B"[^"]*"\B|\n', "", regex=True)
    usual = ";" if decimal == "," and "," not in "".join(bare.head(1)) else ","
    sep = next((mark for mark in "\t;|" if bare.str.count(f"[{mark}]").median() >= 1), usual)
    width = "".join(bare.head(1)).count(sep) + 1  # read_csv would drop the cells beyond it.
    faulty = bare.str.contains(r'\B"') | (bare.str.rstrip(sep).str.count(f"[{sep}]") >= width)
    _refuse(rows, faulty, "has an open quote, or more fields than the first row. See --decimal")
    header = None if rows.head(1).str.match(r"(.*[\t;|,])?\W*\d").all() else 0
    options = {"sep": sep, "header": header, "usecols": range(width), "skipinitialspace": True}
    table = pd.read_csv(io.StringIO("".join(rows.str.normalize("NFKC"))), dtype=str, **options)
    return table.set_axis(rows.tail(len(table)).index).rename(columns=lambda n: str(n).strip())


def _read_column(cells: pd.Series, spellings: str) -> pd.Series:
    flag = "--decimal" if spellings[0] in ".," else "--date_format"
    readings = pd.DataFrame({way: _parse(cells, way) for way in spellings.split("|")})
    best, fitting = readings[readings.count().idxmax()], readings.dropna(axis=1)
    _refuse(cells, best.isna(), f"cannot be read. Correct it, or give {flag}")
    _refuse(cells, fitting.nunique(axis=1) > 1, f"is ambiguous. Give a {flag} of {list(fitting)}")
    return best


def _parse(cells: pd.Series, way: str) -> pd.Series:
    if way in (".", ","):
        thousands = rf"(?<=\d)(?<!\b0)(?<!\d{{4}})(?![{way}])[.,'\u2019\s](?=\d{{3}}\b)"
        digits = cells.str.replace(f"[$€£¥%]|{thousands}", "", regex=True).str.strip()
        digits = digits.where(cells.str.contains(rf"^(?!.*[{way}]\d*[.,]).*\d"))
        return pd.to_numeric(digits.str.translate(str.maketrans(f".{way}\u2212", "?.-")), "coerce")
    months = cells.str.replace(r"[- ]?Q(\d)$", lambda q: f"-{3 * int(q[1]) - 2:02}", regex=True)
    return pd.to_datetime(months, format=way, errors="coerce", utc=True).dt.tz_localize(None)


def _refuse(cells: pd.Series, faulty: pd.Series, fault: str) -> None:
    for row in faulty.index[faulty]:
        raise ValueError(f"Row {row}: {cells[row].strip()!r} {fault}. {_SKIP}")
