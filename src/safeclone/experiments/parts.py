"""An experiment's output folder: whose it is, and the finished parts that a rerun reuses."""

import io
import json
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from filelock import FileLock, Timeout

from safeclone.atomic import write_atomically
from safeclone.errors import InputError

FORMAT = 1
PARTS = "parts"


@contextmanager
def occupy(folder: Path, experiment: str, quick: bool) -> Iterator[None]:
    """Hold `folder` for one run. It must be new, empty, or this same experiment's."""
    owner = experiment + (" --quick" if quick else "")
    marker = folder / PARTS / "owner.json"
    try:
        if marker.exists():
            _check_owner(marker, owner)
        elif folder.is_dir() and any(path != marker.parent for path in folder.iterdir()):
            raise InputError(f"{folder} holds other files. Choose a new or empty folder.")
        marker.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(marker.with_name("lock")).acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another experiment is running in {folder}.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error
    with lock:
        write_atomically(marker, json.dumps({"format": FORMAT, "owner": owner}).encode())
        yield


def _check_owner(marker: Path, owner: str) -> None:
    folder = marker.parent.parent
    try:
        found = json.loads(marker.read_bytes())
        layout, other = found["format"], found["owner"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{marker} is damaged. Choose a new or empty folder.") from error
    if layout != FORMAT:
        raise InputError(f"{folder} has format {layout}, but this version reads {FORMAT}.")
    if other != owner:
        raise InputError(
            f"{folder} holds the results of `{other}`, which `{owner}` would overwrite. "
            "Choose another folder."
        )


def cached(folder: Path, name: str, settings: Any, compute: Callable[[], Any]) -> Any:
    """The stored part `name`, computed first if it is missing, damaged or out of date.

    A fresh part is read back too, so that a resumed run sees just what an unbroken one does.
    """
    path = folder / PARTS / f"{quote(name, safe='')}.npz"
    stamp = json.dumps([FORMAT, version("safeclone"), settings], sort_keys=True)
    try:
        return _read(path, stamp)
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
        pass
    write_atomically(path, _packed(compute(), stamp))
    return _read(path, stamp)


def _packed(value: Any, stamp: str) -> bytes:
    arrays: dict[str, Any] = {}

    def set_aside(leaf: Any) -> Any:
        array = np.asarray(leaf)
        if array.dtype == object:
            raise TypeError(f"A part holds JSON values and arrays, not {type(leaf).__name__}.")
        if array.ndim == 0:
            return array.item()
        key = f"array_{len(arrays)}"
        arrays[key] = array
        return {"__array__": key}

    text = json.dumps(value, default=set_aside)
    buffer = io.BytesIO()
    np.savez_compressed(buffer, stamp=stamp, value=text, **arrays)
    return buffer.getvalue()


def _read(path: Path, stamp: str) -> Any:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
        if stored["stamp"].item() != stamp:
            raise ValueError("The part was made with other settings.")
        return json.loads(
            stored["value"].item(),
            object_hook=lambda item: stored[item["__array__"]] if "__array__" in item else item,
        )
