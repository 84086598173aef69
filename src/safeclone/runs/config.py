"""Settings files: training settings at the top level, and the task's options under `[task]`."""

import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pydantic
import tomli_w

from safeclone.errors import InputError, unknown
from safeclone.training import Settings

MAX_BYTES = 2**20


@dataclass(frozen=True)
class Config:
    """What a settings file holds."""

    settings: Settings = field(default_factory=Settings)
    options: Mapping[str, Any] = field(default_factory=dict)
    """The `[task]` table, which is the task's to check."""

    @classmethod
    def read(cls, path: Path) -> "Config":
        """The settings in a TOML file. An error names the file, the key and the likely fix."""
        try:
            with Path(path).open("rb") as file:
                content = file.read(MAX_BYTES + 1)
            if len(content) > MAX_BYTES:
                raise InputError(f"A settings file may hold at most {MAX_BYTES:,} bytes.")
            return cls.of(tomllib.loads(content.decode("utf-8-sig")))
        except OSError as error:
            raise InputError(f"Cannot read the settings file {path}: {error.strerror}.") from error
        except UnicodeDecodeError as error:
            line = error.object[: error.start].count(b"\n") + 1
            raise InputError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from error
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(f"{path} is not valid TOML: {error}.") from error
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
            return cls(Settings.model_validate(values), options)
        except pydantic.ValidationError as error:
            raise InputError(" ".join(map(_explain, error.errors()))) from error

    def changed(self, changes: Mapping[str, Any]) -> "Config":
        """A copy with other values. A key may be dotted, as in `task.car.mass`."""
        table = _nested([*self.flat().items(), *_flatten(changes)])
        return self.of(table)

    def table(self) -> dict[str, Any]:
        """Every setting, defaults included."""
        values = self.settings.model_dump(mode="json", exclude_none=True)
        return values | ({"task": self.options} if self.options else {})

    def flat(self) -> dict[str, Any]:
        """Every setting under a dotted key."""
        return dict(_flatten(self.table()))

    def to_toml(self) -> bytes:
        """A file that `read` turns back into these settings."""
        return tomli_w.dumps(self.table()).encode()


def parse_value(text: str) -> Any:
    """A value typed on the command line: TOML if it is, and otherwise the text itself."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def _explain(problem: Any) -> str:
    path = [str(part) for part in problem["loc"]]
    key = ".".join(path)
    if problem["type"] == "extra_forbidden":
        model: Any = Settings
        for part in path[:-1]:
            model = model.model_fields[part].annotation
        known = [*model.model_fields, *([] if path[:-1] else ["task"])]
        return str(unknown("setting", key, (".".join([*path[:-1], name]) for name in known)))
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")
    return f"{key} = {problem['input']!r}: {message}." if key else f"{message}."


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _nested(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        *parents, name = key.split(".")
        inner = table
        for parent in parents:
            if not isinstance(inner.get(parent), dict):
                inner[parent] = {}
            inner = inner[parent]
        inner[name] = value
    return table
