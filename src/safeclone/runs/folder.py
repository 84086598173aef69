"""The files of a run, written so that no crash and no second process can damage them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from safeclone.atomic import is_partial, write_atomically
from safeclone.errors import InputError

POLICY = "policy.safetensors"
ONNX = "policy.onnx"
CONFIG = "config.toml"
METRICS = "metrics.json"
REPORT = "report.html"
TRAINING = "training.json"
MANIFEST = "run.json"
CHECKPOINTS = "checkpoints"
_LOCK = ".lock"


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
    return all(path.name == _LOCK or is_partial(path) for path in folder.iterdir())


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
        for leftover in filter(is_partial, (*folder.iterdir(), *folder.glob(f"{CHECKPOINTS}/*"))):
            leftover.unlink()
        yield
    finally:
        if created and is_vacant(folder):
            with suppress(OSError):
                (folder / _LOCK).unlink()
                folder.rmdir()
        lock.release()
