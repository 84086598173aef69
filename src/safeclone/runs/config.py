"""Settings files: training settings at the top level, and the task's options under `[task]`."""

import codecs
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pydantic
import tomli_w

from safeclone.errors import InputError, unknown
from safeclone.report.wording import flattened
from safeclone.training import Settings

MAX_BYTES = 2**20


@dataclass(frozen=True)
class Config:
    """What a settings file holds."""

    settings: Settings = field(default_factory=lambda: Settings.model_validate({}))
    options: Mapping[str, Any] = field(default_factory=dict)
    """The `[task]` table, which is the task's to check."""
    given: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)
    """The table that these came from, without the defaults, some of which follow the recipe."""

    @classmethod
    def read(cls, path: str | Path) -> "Config":
        """The settings in a TOML file. An error names the file, the key and the likely fix."""
        table = read_toml(Path(path))
        try:
            return cls.of(table)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error

    @classmethod
    def of(cls, table: Mapping[str, Any]) -> "Config":
        """The settings in a table like that of a file."""
        values = dict(table)
        options = values.pop("task", {})
        if not isinstance(options, Mapping):
            raise InputError(f"[task] must be a table of the task's options, not {options!r}.")
        try:
            return cls(Settings.model_validate(values), options, table)
        except pydantic.ValidationError as error:
            raise InputError(" ".join(map(_explain, error.errors()))) from error

    def changed(self, changes: Mapping[str, Any]) -> "Config":
        """A copy with other values. A key may be dotted, as in `task.car.mass`."""
        given = self.given
        if given is None:
            given = {**self.settings.model_dump(exclude_unset=True), "task": self.options}
        return self.of(_nested([*flattened(given), *flattened(changes)]))

    def table(self) -> dict[str, Any]:
        """Every setting, defaults included."""
        values = self.settings.model_dump(mode="json", exclude_none=True)
        return values | ({"task": self.options} if self.options else {})

    def flat(self) -> dict[str, Any]:
        """Every setting under a dotted key."""
        return dict(flattened(self.table()))

    def to_toml(self) -> bytes:
        """A file that `read` turns back into these settings."""
        try:
            return tomli_w.dumps(self.table()).encode()
        except (TypeError, ValueError) as error:
            raise InputError(f"The settings cannot be stored as TOML: {error}.") from error


def read_toml(path: Path) -> dict[str, Any]:
    """The table in a settings file, unchecked."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{path}: a settings file may hold at most {MAX_BYTES:,} bytes.")
        # Windows PowerShell writes UTF-16 when output is redirected.
        wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if wide else "utf-8-sig")
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise InputError(f"Cannot read the settings file {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error


def parse_values(text: str) -> list[Any]:
    """Values typed with commas between them, as in `1,2`, `a,b` or `[32,32],[64]`."""
    values = parse_value(f"[{text}]")
    return values if isinstance(values, list) else [parse_value(v.strip()) for v in text.split(",")]


def parse_value(text: str) -> Any:
    """A value typed on the command line: TOML if it is, and otherwise the text itself."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return text


def _explain(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return str(unknown("setting", key, [*Settings.model_fields, "task"]))
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")
    return f"{key} = {problem['input']!r}: {message}." if key else f"{message}."


def _nested(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        *parents, name = key.split(".")
        inner = table
        for parent in parents:
            inner = inner.setdefault(parent, {})
            if not isinstance(inner, dict):
                raise InputError(f"Cannot set {key}: {parent} is {inner!r}, and not a table.")
        inner[name] = value
    return table
