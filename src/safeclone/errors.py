"""Errors that the command line shows as a message instead of a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Something that the user supplied is wrong. The message names the cause."""


class RunError(RuntimeError):
    """Work that began with good input could not go on. The message names the cause."""


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among the `known` ones, with a guess at the typo."""
    known = list(known)
    close = difflib.get_close_matches(name, known, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return InputError(f"Unknown {kind} {name!r}.{guess} Known: {', '.join(known) or 'none'}.")
