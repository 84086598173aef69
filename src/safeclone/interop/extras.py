"""Import a library that is not installed by default."""

import importlib
from typing import Any

from safeclone.errors import InputError


def require(name: str) -> Any:
    """The library `name`, which the extra of the same name installs."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            f"This needs {name}. Install it with: pip install 'safeclone[{name}]' ({error})"
        ) from error
