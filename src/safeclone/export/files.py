"""Writing a file so that a failure leaves the old one in place."""

import os
from pathlib import Path

from safeclone.errors import InputError


def write(path: Path, content: bytes) -> None:
    """Write `path` whole or not at all, and create its folder if needed."""
    partial = path.parent / f".{path.name}.{os.getpid()}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
