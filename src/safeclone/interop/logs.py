"""Recorded states and actions, from arrays, npz, CSV or Minari."""

import logging
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from safeclone.errors import InputError
from safeclone.interop.minari_log import is_minari, minari_episodes
from safeclone.signals import Signal
from safeclone.system import System
from safeclone.tables import MAX_BYTES, match_columns, read_columns

_STATE_KEYS = ("states", "state", "observations", "observation", "obs")
_ACTION_KEYS = ("actions", "action", "acts")


@dataclass(frozen=True, eq=False)
class Log:
    """Finite states, the action taken in each, and notes on what was dropped or clipped."""

    states: np.ndarray
    actions: np.ndarray
    notes: tuple[str, ...] = ()


def load_log(source: Any, system: System) -> tuple[np.ndarray, np.ndarray]:
    """The states and actions of `read_log`. Its notes are logged as warnings."""
    log = read_log(source, system)
    for note in log.notes:
        logging.getLogger(__name__).warning(note)
    return log.states, log.actions


def read_log(source: Any, system: System) -> Log:
    """Read a log whose action in row t is the one taken *in* state t.

    Args:
        source: the path of a text table, an npz file or a Minari data set's folder;
            `"minari:ID"` or a `MinariDataset`; a pair `(states, actions)` for one episode or
            for several; or a mapping or data frame of those two, or of one array a signal.
            An episode may hold one more state than actions.
    """
    is_path = isinstance(source, str | Path)
    name = str(source) if is_path else "The log"
    if is_minari(source):
        return _joined(name, minari_episodes(source), system)
    if is_path and Path(source).suffix.lower() != ".npz":
        table = read_columns(source, [*system.states, *system.actions], finite=False)
        values = np.stack(list(table.columns.values()), axis=1)
        states, actions = np.split(values, [len(system.states)], axis=1)
        return _checked(name, states, actions, system, lambda row: f"line {table.lines[row]}")
    pair = _pair(name, _read_npz(Path(source)) if is_path else source, system)
    return _joined(name, _episodes(name, *pair), system)


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size <= MAX_BYTES:
            with np.load(path, allow_pickle=False) as arrays:
                return dict(arrays)
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path} as an npz file of plain arrays: {error}") from error
    raise InputError(f"{path} unpacks to more than the limit of {MAX_BYTES >> 30} GiB.")


def _pair(name: str, source: Any, system: System) -> tuple[Any, Any]:
    """The states and the actions in any of the containers that `read_log` takes."""
    if hasattr(source, "columns"):
        source = {column: source[column].to_numpy() for column in source.columns}
    if isinstance(source, Mapping):
        by_key = {str(key).casefold(): value for key, value in source.items()}
        states, actions = (
            next((by_key[key] for key in keys if key in by_key), source)
            for keys in (_STATE_KEYS, _ACTION_KEYS)
        )
        return _by_name(name, states, system.states), _by_name(name, actions, system.actions)
    if hasattr(source, "states") and hasattr(source, "actions"):
        return source.states, source.actions
    if isinstance(source, tuple | list) and len(source) == 2:
        return source[0], source[1]
    raise InputError(
        f"A log is a path, a pair (states, actions) or a mapping, not {type(source).__name__}."
    )


def _by_name(name: str, values: Any, signals: Sequence[Signal]) -> Any:
    """A mapping of one array a signal as a single array. Anything else is left as it is."""
    if not isinstance(values, Mapping):
        return values
    arrays = list(values.values())
    positions = match_columns([str(key) for key in values], signals, (), {}, name)
    columns = [_array(name, arrays[position]) for position in positions.values()]
    columns = [c[..., 0] if c.ndim > 1 and c.shape[-1] == 1 else c for c in columns]
    if len({column.shape for column in columns}) > 1:
        shapes = {key: column.shape for key, column in zip(positions, columns, strict=True)}
        raise InputError(f"{name}: the signals differ in shape: {shapes}.")
    return np.stack(columns, axis=-1)


def _episodes(name: str, states: Any, actions: Any) -> Iterable[tuple[Any, Any]]:
    has_first = isinstance(states, Sequence) or getattr(states, "ndim", 0) > 0
    if not (has_first and len(states) and np.ndim(states[0]) == 2):
        return [(states, actions)]
    if not hasattr(actions, "__len__") or len(states) != len(actions):
        raise InputError(
            f"{name}: the actions are not in {len(states)} episodes, as the states are."
        )
    return zip(states, actions, strict=True)


def _joined(name: str, episodes: Iterable[tuple[Any, Any]], system: System) -> Log:
    states, actions = [], []
    for index, (seen, taken) in enumerate(episodes):
        where = f"{name}, episode {index}"
        seen, taken = _rows(where, seen, system.states), _rows(where, taken, system.actions)
        if len(seen) - len(taken) not in (0, 1):
            raise InputError(
                f"{where}: {len(seen)} states and {len(taken)} actions. An episode has as many "
                "states as actions, or one more. Give several episodes as a list, not end to end."
            )
        states.append(seen[: len(taken)])
        actions.append(taken)
    if not sum(map(len, actions)):
        raise InputError(f"{name} holds no actions.")
    starts = np.cumsum([0, *map(len, actions)])

    def place(row: int) -> str:
        episode = np.searchsorted(starts, row, side="right") - 1
        return f"episode {episode}, step {row - starts[episode]}"

    return _checked(name, np.concatenate(states), np.concatenate(actions), system, place)


def _rows(where: str, values: Any, signals: Sequence[Signal]) -> np.ndarray:
    rows = _array(where, _by_name(where, values, signals))
    if rows.ndim == 1 and (len(signals) == 1 or not rows.size):
        rows = rows.reshape(-1, len(signals))
    if rows.ndim != 2 or rows.shape[1] != len(signals):
        names = ", ".join(signal.name for signal in signals)
        raise InputError(
            f"{where}: expected shape (steps, {len(signals)}) for {names}, but got {rows.shape}."
        )
    return rows


def _array(where: str, values: Any) -> np.ndarray:
    try:
        return np.asarray(values).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise InputError(f"{where}: expected an array of real numbers. {error}") from error


def _checked(
    name: str, states: np.ndarray, actions: np.ndarray, system: System, place: Callable[[int], str]
) -> Log:
    """Drop the rows that are not finite and clip the actions, unless that is most of the log."""
    notes = []

    def count(marked: np.ndarray, what: str, remedy: str, hint: str) -> None:
        rows = np.flatnonzero(marked)
        some = "; ".join(map(place, rows[:3])) + ("; ..." if len(rows) > 3 else "")
        finding = f"{name}: {len(rows):,} of {len(marked):,} rows {what} ({some})."
        if 2 * len(rows) > len(marked):
            raise InputError(f"{finding} {hint}")
        if len(rows):
            notes.append(f"{finding} They are {remedy}.")

    unlabelled = np.isnan(actions).all(axis=1)
    if unlabelled[0] and not unlabelled[-1] and np.isfinite(states[0]).all():
        raise InputError(
            f"{name}, {place(0)}: the first state has no action, as if each row held the action "
            "that led to its state. Move the actions up a row, or else remove this row."
        )
    largest = np.finfo(np.float32).max
    gaps = ~(np.abs(np.hstack([states, actions])) <= largest)
    finite = ~gaps.any(axis=1)
    signals = zip((*system.states, *system.actions), gaps.any(axis=0), strict=True)
    names = ", ".join(signal.name for signal, has_gap in signals if has_gap)
    count(~finite, f"have a missing or non-finite {names}", "dropped", "Too few are left to trust.")
    clipped = actions.clip(system.low, system.high)
    beyond = np.abs(actions - clipped) > 1e-3 * (system.high - system.low)
    limits = f"The limits are {system.low} to {system.high}. Check the units, or clip the log."
    count(finite & beyond.any(axis=1), "have an action beyond its limits", "clipped", limits)
    return Log(states[finite].astype(np.float32), clipped[finite].astype(np.float32), tuple(notes))
