"""Write a file whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safeclone.errors import InputError, RunError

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


def is_partial(path: Path) -> bool:
    """Whether a write that was cut short left this file."""
    return path.name.startswith(_PARTIAL)
