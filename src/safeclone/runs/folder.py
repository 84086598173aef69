"""The files of a run, written so that no crash and no second process can damage them."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from safeclone.errors import InputError, RunError

POLICY = "policy.safetensors"
ONNX = "policy.onnx"
CONFIG = "config.toml"
METRICS = "metrics.json"
REPORT = "report.html"
TRAINING = "training.json"
MANIFEST = "run.json"
CHECKPOINTS = "checkpoints"
_LOCK = ".lock"
_PARTIAL = ".partial-"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary path to write to. It replaces `path` once it is whole and on the disk."""
    partial = path.with_name(f"{_PARTIAL}{os.getpid()}-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
        _sync_folder(path.parent)
    except (OSError, InputError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__  # As exporters wrap it.
        if not isinstance(cause, OSError):
            raise
        raise RunError(
            f"Cannot write {path}: {cause.strerror or cause}. What was saved before is intact."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_atomically(path: Path, content: bytes) -> None:
    """Whatever happens, `path` holds either what it held before or all of `content`."""
    with replacing(Path(path)) as partial:
        partial.write_bytes(content)


def write_json(path: Path, content: Any) -> None:
    """`write_atomically` for strict JSON, in which a number that is not finite becomes null."""
    text = json.dumps(content, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))
    strict = json.loads(text, parse_constant=lambda _: None)
    write_atomically(path, json.dumps(strict, indent=2).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    """The object in one of a run's JSON files."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} is damaged: it holds no JSON object.")
    return content


def is_vacant(folder: Path) -> bool:
    """Whether a new run can start in `folder` without touching anything of value."""
    if not folder.exists():
        return True
    if not folder.is_dir():
        raise InputError(f"{folder} is a file, but a run needs a folder.")
    return all(path.name == _LOCK or _is_partial(path) for path in folder.iterdir())


def _is_partial(path: Path) -> bool:
    # An exporter that is given a temporary path writes to a hidden one of its own first.
    return path.name.startswith((_PARTIAL, f".{_PARTIAL}"))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only writer of `folder`. The lock ends with the process, however it ends.

    A folder that is created here is removed again if nothing was written to it.
    """
    lock = filelock.FileLock(folder / _LOCK)
    try:
        created = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another process is writing to {folder}.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error
    try:
        for leftover in filter(_is_partial, (*folder.iterdir(), *folder.glob(f"{CHECKPOINTS}/*"))):
            leftover.unlink()
        yield
    finally:
        if created and is_vacant(folder):
            with suppress(OSError):
                (folder / _LOCK).unlink()
                folder.rmdir()
        lock.release()
