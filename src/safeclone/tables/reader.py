"""Turn the rows under a header into numbers, or name the line that stops it."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from safeclone.errors import InputError
from safeclone.signals import Signal
from safeclone.tables.header import (
    COMMENT,
    SEARCHED_LINES,
    SEPARATORS,
    Aliases,
    Header,
    check_unit,
    find_header,
    split,
)

MAX_BYTES = 2**30

# A row that starts with a spreadsheet's error value is data, not a comment.
_SHEET_ERROR = r"#(?:n/a|div/0!|value!|ref!|name\?|num!|null!|#{2,})"
_NO_VALUE = rf"(?i)^(?:|-?nan|na|n/a|null|none|{_SHEET_ERROR})$"
_SUMMARY = r"(?i)^\s*(?:grand |sub)?(?:totals?|sum|mean|average):?\s*$"
_BETWEEN_CELLS = "\x1f"


@dataclass(frozen=True, eq=False)
class Table:
    """Columns by signal name, and the line of the file (from 1) that each row came from."""

    columns: dict[str, np.ndarray]
    lines: np.ndarray


def read_table(
    path: str | Path, columns: Sequence[str | Signal], *, aliases: Aliases | None = None
) -> np.ndarray:
    """The named columns of a text table, as finite numbers of shape `(rows, len(columns))`."""
    return np.stack(list(read_columns(path, columns, aliases=aliases).columns.values()), axis=1)


def read_columns(
    path: str | Path,
    columns: Sequence[str | Signal],
    *,
    optional: Sequence[str | Signal] = (),
    aliases: Aliases | None = None,
    finite: bool = True,
) -> Table:
    """Read columns by name. Every line under the header is a row, a comment, blank or an error.

    Args:
        columns: must be present. If a `Signal` has a unit, a column labelled otherwise is refused.
        optional: read if present.
        aliases: other names that a column may go by.
        finite: refuse empty cells, NaN and infinity. Otherwise an empty cell reads as NaN.
    """
    path = Path(path)
    required, extra = (
        [Signal(item) if isinstance(item, str) else item for item in group]
        for group in (columns, optional)
    )
    lines = _lines(path)
    header = find_header(path, lines["text"].head(SEARCHED_LINES), required, extra, aliases or {})
    _refuse_data_above(path, lines, header)
    signals = [signal for signal in (*required, *extra) if signal.name in header.positions]

    rows, separator = _rows(path, lines, header)
    rows = _without_units_row(path, rows, header, signals)
    if rows.is_empty():
        raise InputError(f"{path}, line {header.line}: there are no rows under the header.")
    _check_shape(path, rows, header)
    cells = rows.select(
        pl.col("cells").list.get(position).str.strip_chars().alias(name)
        for name, position in header.positions.items()
    )
    numbers = rows["line"].to_numpy()
    return Table(_numbers(path, cells, numbers, separator, finite), numbers)


def _lines(path: Path) -> pl.DataFrame:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a file.")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 30} GiB.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: this is not UTF-8 text. Save the table as CSV in UTF-8."
        ) from error
    if not text or text.isspace():
        raise InputError(f"{path} is empty.")
    return pl.DataFrame({"text": text.split("\n")}).with_row_index("line", offset=1)


def _refuse_data_above(path: Path, lines: pl.DataFrame, header: Header) -> None:
    for number, text in lines.head(header.line - 1).iter_rows():
        if re.fullmatch(r"""[-+\d.eE\s",;|]{1,10000}""", text) and re.search(r"\d", text):
            counts = [len(split(text, separator)) for separator in SEPARATORS]
            if len(header.cells) in counts:
                raise InputError(
                    f"{path}, line {number}: a row of data above the header on line {header.line}."
                )


def _rows(path: Path, lines: pl.DataFrame, header: Header) -> tuple[pl.DataFrame, str]:
    """The `line` and `cells` of each row, less comments, blank rows and repeats of the header."""
    text, heading = pl.col("text"), lines["text"][header.line - 1]
    is_comment = text.str.contains(COMMENT) & ~text.str.contains(
        rf'(?i)^\s*"?{_SHEET_ERROR}"?(?:\s*[,;\t|]| +[-+.\d#])'
    )
    is_repeat = text.str.strip_chars_start("\ufeff") == heading
    body = lines.slice(header.line).filter(text.str.contains(r'[^\s,;|"]'), ~is_comment, ~is_repeat)

    separator = header.separator
    if heading.lstrip().startswith("#") and len(body):
        # numpy.savetxt writes a header as it was typed, whatever separates the numbers.
        first = body["text"][0][:10_000]
        fitting = (s for s in (separator, *SEPARATORS) if len(split(first, s)) == len(header.cells))
        separator = next(fitting, separator)
    if separator == " ":
        body = body.with_columns(text.str.strip_chars().str.replace_all(r"\s+", " "))
    if body["text"].str.contains('"', literal=True).any():
        return _unquoted(path, body, separator), separator
    return body.select("line", cells=text.str.split(separator)), separator


def _unquoted(path: Path, body: pl.DataFrame, separator: str) -> pl.DataFrame:
    """Split rows whose cells may be in quotes, and may then hold separators and line breaks."""
    reader = csv.reader(
        body["text"].str.strip_chars(" "), delimiter=separator, skipinitialspace=True, strict=True
    )
    starts, rows = [0], []
    try:
        for cells in reader:
            rows.append(_BETWEEN_CELLS.join(cells))
            starts.append(reader.line_num)
    except csv.Error as error:
        line = body["line"][starts[-1]]
        raise InputError(f"{path}, line {line}: the quotes do not pair up ({error}).") from error
    return pl.DataFrame(
        {
            "line": body["line"].gather(starts[:-1]),
            "cells": pl.Series(rows).str.split(_BETWEEN_CELLS),
        }
    )


def _without_units_row(
    path: Path, rows: pl.DataFrame, header: Header, signals: Sequence[Signal]
) -> pl.DataFrame:
    if rows.is_empty():
        return rows
    line, cells = rows.row(0)
    labels = [cell.strip() for cell in cells] + [""] * len(header.cells)
    wanted = [labels[header.positions[signal.name]] for signal in signals]
    is_value = rf"(?i)[-+−]?(?:[.,]?\d(?!/).*|inf.*|nan)|na|n/a|null|none|{_SHEET_ERROR}"
    if not any(wanted) or any(re.fullmatch(is_value, label) for label in labels):
        return rows
    for label, signal in zip(wanted, signals, strict=True):
        check_unit(label, signal, f"{path}, line {line}")
    return rows.slice(1)


def _check_shape(path: Path, rows: pl.DataFrame, header: Header) -> None:
    """Refuse rows whose cells cannot be told apart, and a last row that sums up the others."""
    cells, count = pl.col("cells"), len(header.cells)
    uneven = rows.filter(cells.list.len() != count).filter(
        (cells.list.len() < count) | cells.list.slice(count).list.join("").str.contains(r"\S")
    )
    if len(uneven):
        line, found = uneven.row(0)
        may_be_decimal = len(found) > count and header.separator == ","
        hint = " Decimal commas need another separator." if may_be_decimal else ""
        raise InputError(
            f"{path}, line {line}: the header on line {header.line} has {count} cells, but this "
            f"row has {len(found)}.{hint} It starts {found[0][:40]!r}."
        )
    line, last = rows.row(-1)
    if any(re.match(_SUMMARY, cell) and cell not in rows.row(0)[1] for cell in last):
        raise InputError(f"{path}, line {line}: this row sums up the others. Remove it.")


def _numbers(
    path: Path, cells: pl.DataFrame, lines: np.ndarray, separator: str, finite: bool
) -> dict[str, np.ndarray]:
    def refuse(wrong: pl.DataFrame, cause: str) -> None:
        """Raise for the first cell, in the file's order, that is marked in `wrong`."""
        found = [(column.arg_max() or 0, column.name) for column in wrong if column.any()]
        if found:
            row, name = min(found)
            raise InputError(
                f"{path}, line {lines[row]}: {name} is {cells[name][row][:40]!r}, {cause}"
            )

    def anywhere(marks: pl.Expr) -> bool:
        return any(column.any() for column in cells.select(marks))

    every = pl.all()
    values = cells.cast(pl.Float64, strict=False)
    if any(column.has_nulls() for column in values):
        comma, point = (every.str.contains(mark, literal=True) for mark in ",.")
        if anywhere(comma):
            grouped = every.str.contains(r"^[-+−]?[1-9]\d{0,2}(?:[.,]\d{3})+$")
            for doubtful in (comma & point, grouped) if anywhere(point) else ():
                refuse(
                    cells.select(doubtful),
                    "but the table has both commas and points in its numbers. Use one decimal "
                    "mark and no thousands separators.",
                )
            if separator != ";" and not anywhere(comma & ~grouped):
                refuse(
                    cells.select(comma),
                    "where the comma may mark decimals or thousands. Use decimal points.",
                )
        text = every.str.replace(",", ".", literal=True).str.replace_all("−", "-", literal=True)
        values = cells.select(text.cast(pl.Float64, strict=False))
        unread = {c.name: c.is_null() & ~cells[c.name].str.contains(_NO_VALUE) for c in values}
        refuse(pl.DataFrame(unread), "which is not a number.")
        values = values.fill_null(np.nan)
    if finite:
        refuse(values.select(~every.is_finite()), "but a finite number is needed.")
    return {column.name: column.to_numpy(writable=True) for column in values}
