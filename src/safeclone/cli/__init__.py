"""The command line. Each public module here holds one command, as a function of the same name.

A command imports what it needs inside its function, so that `--help` answers at once.
"""

import atexit
import gc
import importlib
import io
import pkgutil
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from safeclone.errors import InputError, RunError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The status is 2 for bad input, 1 for work that failed and 130 for Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name or unit may not fit the encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.set_threshold(100_000)  # Importing and tracing make many objects, and little garbage.
    if arguments is None:  # The process is ours, and need not take those objects apart at its end.
        atexit.register(gc.freeze)
    try:
        application()(arguments, prog_name="safeclone")
    except SystemExit as end:
        return end.code if isinstance(end.code, int) else int(end.code is not None)
    except (InputError, RunError, OSError) as error:
        print(f"Error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return 0


def application() -> typer.Typer:
    """Every command, under one name."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_root)
    for _, name, _ in pkgutil.iter_modules(__path__):
        if not name.startswith("_"):
            app.command()(getattr(importlib.import_module(f"{__name__}.{name}"), name))
    return app


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"safeclone {version('safeclone')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train small neural control policies that stay safe with no filter at run time.

    Start with: safeclone train racing
    """
