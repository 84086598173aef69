"""Find the header of a table, and match its names and units to the signals wanted."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from safeclone.errors import InputError
from safeclone.signals import Signal

SEPARATORS = (";", "\t", ",", "|", " ")
COMMENT = r'^\s*"?(?:#|%|//)'
SEARCHED_LINES = 500
MAX_HEADER_LENGTH = 100_000

Aliases = Mapping[str, Sequence[str]]

_WITH_UNIT = re.compile(r"(.+?)\s*[(\[{](.{0,40})[)\]}]")
_SPELLINGS = {
    r"met(er|re)s?": "m",
    r"sec(ond)?s?": "s",
    r"radians?": "rad",
    r"degrees?|°": "deg",
    r"(?<=m)ps|(?<=rad)ps": "/s",
    r"/s/s": "/s2",
}


class MissingColumns(InputError):
    """A table lacks the columns in `missing`."""

    def __init__(self, message: str, missing: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.missing = tuple(missing)


@dataclass(frozen=True)
class Header:
    """A header: its line (from 1), its cells, and the position of each signal among them."""

    line: int
    separator: str
    cells: list[str]
    positions: dict[str, int]


def split(line: str, separator: str) -> list[str]:
    """The cells of one line, without the empty ones at its end."""
    if separator == " ":
        line = re.sub(r" (?=[(\[{])", "", " ".join(line.split()))
    cells = [cell.strip() for cell in next(csv.reader([line], _dialect(separator)), [])]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _dialect(separator: str) -> type[csv.Dialect]:
    return type("Cells", (csv.excel,), {"delimiter": separator, "skipinitialspace": True})


def find_header(
    path: Path,
    lines: Iterable[str],
    required: Sequence[Signal],
    optional: Sequence[Signal],
    aliases: Aliases,
) -> Header:
    """The line that names every required signal. Titles and comments may come before it.

    Of several such lines above the data (a header and its description), the last one that has as
    many cells as the data counts.
    """
    scores: list[tuple[int, Header]] = []
    best_score, line = 0, ""
    for number, line in enumerate(lines, start=1):
        line = line[:MAX_HEADER_LENGTH]
        if best_score == len(required) and _is_data(line, len(required)):
            break
        for separator in reversed(SEPARATORS):
            cells = split(re.sub(r'^ *("?)(#+|%|//) *', r"\1", line), separator)
            score = sum(bool(_candidates(cells, signal, aliases)) for signal in required)
            if score >= max(best_score, 1):
                best_score = score
                scores.append((score, Header(number, separator, cells, {})))
    if not best_score:
        names = ", ".join(signal.name for signal in required)
        raise MissingColumns(
            f"{path}, line 1: found no header. Put a line above the data that names the "
            f"columns: {names}.",
            [signal.name for signal in required],
        )
    rivals = [header for score, header in reversed(scores) if score == best_score]
    best = max(rivals, key=lambda header: len(header.cells) == len(split(line, header.separator)))
    where = f"{path}, line {best.line}"
    positions = match_columns(best.cells, required, optional, aliases, where)
    return Header(best.line, best.separator, best.cells, positions)


def _is_data(line: str, columns: int) -> bool:
    """Whether a line starts with a number, or is no comment and has one for each column."""
    if re.match(r'[\s",;|]*[-+]?\.?\d', line):
        return True
    numbers = re.findall(r'[\s,;|]"?[-+]?\.?\d', line)
    return len(numbers) >= columns and not re.match(COMMENT, line)


def match_columns(
    names: Sequence[str],
    required: Sequence[Signal],
    optional: Sequence[Signal],
    aliases: Aliases,
    where: str,
) -> dict[str, int]:
    """The position among `names` of each signal, whatever the case, spacing and unit label."""
    positions: dict[str, int] = {}
    for signal in (*required, *optional):
        found = _candidates(names, signal, aliases)
        if len(found) > 1:
            rivals = " and ".join(f"{names[index]!r} (column {index + 1})" for index in found[:5])
            raise InputError(f"{where}: {rivals} could each be {signal.name}. Rename one.")
        if found and found[0] not in positions.values():
            positions[signal.name] = found[0]
            labelled = _WITH_UNIT.fullmatch(_plain(names[found[0]]))
            if labelled and _key(names[found[0]]) != _key(signal.name):
                check_unit(labelled[2], signal, where)
    missing = [signal.name for signal in required if signal.name not in positions]
    if missing:
        present = ", ".join(name[:40] for name in names[:40])
        raise MissingColumns(
            f"{where}: no column for {', '.join(missing)}. The columns are: {present}.", missing
        )
    return positions


def check_unit(label: str, signal: Signal, where: str) -> None:
    """Refuse a column that is labelled with another unit than its signal's."""
    if _unit(signal.unit) and _unit(label) not in ("", _unit(signal.unit)):
        raise InputError(
            f"{where}: {signal.name} is labelled {label!r}, but must be in {signal.unit}. "
            "Convert the values and correct the label."
        )


def _candidates(names: Sequence[str], signal: Signal, aliases: Aliases) -> list[int]:
    """Positions of the names that fit `signal`, by the strictest rule that any of them meets."""
    own = _key(signal.name)
    others = {own, *map(_key, aliases.get(signal.name, ()))}
    rules = (
        lambda name: _plain(name) == _plain(signal.name),
        lambda name: own in (_key(name), _key(_without_unit(name, signal))),
        lambda name: _key(_without_unit(name, signal)) in others,
    )
    for rule in rules:
        if found := [index for index, name in enumerate(names) if len(name) < 200 and rule(name)]:
            return found
    return []


def _without_unit(name: str, signal: Signal) -> str:
    """`name` less a unit in brackets, and less the signal's own unit as a suffix (`vx_mps`)."""
    name = _plain(name)
    if labelled := _WITH_UNIT.fullmatch(name):
        name = labelled[1]
    suffixed = re.fullmatch(r"(.+?)[_ ]+([^_ ]+)", name)
    is_unit = suffixed and signal.unit and _unit(suffixed[2]) == _unit(signal.unit)
    return suffixed[1] if suffixed and is_unit else name


def _plain(text: str) -> str:
    # A header's comment mark moves with its cell when a spreadsheet reorders the columns.
    return unicodedata.normalize("NFKC", text).casefold().strip().removeprefix("#").lstrip()


def _key(name: str) -> str:
    # Primes and other marks stay: x' is not x.
    return re.sub(r"[\s_.\-()\[\]{}]", "", _plain(name))


def _unit(label: str) -> str:
    label = re.sub(r"[\s^*·()\[\]{}]|^-$", "", _plain(label))
    for pattern, short in _SPELLINGS.items():
        label = re.sub(pattern, short, label)
    return "" if label == "-" else label
