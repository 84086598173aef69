"""What a run folder was made from: enough to rebuild its task and to refuse a changed resume."""

import hashlib
import io
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import numpy as np
import pydantic

from safeclone import seeds
from safeclone.atomic import write_atomically
from safeclone.errors import InputError
from safeclone.policy import Policy
from safeclone.runs.checkpoint import digest
from safeclone.runs.config import Config
from safeclone.runs.folder import CONFIG, MANIFEST, METRICS, POLICY, REPORT, read_json, write_json
from safeclone.task import Task

FORMAT = 1
Log = tuple[np.ndarray, np.ndarray]

# A folder from someone else must not be able to name a file to import, or one outside itself.
_BuiltIn = Annotated[str, pydantic.Field(pattern=r"^[A-Za-z0-9_-]+$")]
_Copy = Annotated[str, pydantic.Field(pattern=r"^(track|log)(\.\w+)?$")]


@dataclass(frozen=True)
class Source:
    """Where a task came from: a built-in name, a `.py` file or neither, and a track file."""

    task: str | None = None
    track: Path | None = None

    @property
    def file(self) -> Path | None:
        return Path(self.task) if self.task and self.task.endswith(".py") else None


class Manifest(pydantic.BaseModel):
    """The content of `run.json`.

    Attributes:
        track, log: names of the copies in the folder.
        inputs: everything that must stay the same for a run to resume, by name.
        probe: what the dynamics and constraints give at a few states.
    """

    format: int = FORMAT
    version: str
    command: str = "train"
    task: str
    built_in: _BuiltIn | None = None
    task_file: str | None = None
    track: _Copy | None = None
    log: _Copy | None = None
    inputs: dict[str, str] = {}
    checksums: dict[str, str] = {}
    probe: list[float] = []

    def changes_from(self, old: "Manifest") -> Iterator[str]:
        """Each difference that would make a resumed run differ from an uninterrupted one."""
        if self.command != old.command:
            yield f"it was made by `{old.command}`"
        for name in {**old.inputs, **self.inputs}:
            before, now = old.inputs.get(name, "unset"), self.inputs.get(name, "unset")
            if before != now:
                yield f"{name} was {before} and is now {now}"
        for name in {**old.checksums, **self.checksums}:
            if old.checksums.get(name) != self.checksums.get(name):
                yield f"the {name} has changed"
        # Not a checksum, since the last digits depend on the processor.
        if len(self.probe) != len(old.probe) or not np.allclose(self.probe, old.probe, 1e-4, 1e-5):
            yield "the task's starts, dynamics or constraints have changed"


def describe(task: Task, config: Config, source: Source | None, log: Log | None) -> Manifest:
    """The manifest of a run with these inputs."""
    system = task.system
    inputs = {
        "the task": task.name,
        **config.flat(),
        "the task's steps": task.steps,
        "the task's horizon": task.horizon,
        "the action range": [system.low.tolist(), system.high.tolist()],
        **{f"the parameter {name}": float(str(value)) for name, value in system.params.items()},
    }
    manifest = Manifest(
        version=version("safeclone"),
        task=task.name,
        inputs={name: json.dumps(value, default=str) for name, value in inputs.items()},
        probe=_probe(task),
    )
    if source and source.file:
        manifest.task_file = source.file.name
        manifest.checksums["task file"] = checksum(source.file)
    elif source:
        manifest.built_in = source.task
    if source and source.track:
        suffix = source.track.suffix
        manifest.track = "track" + (suffix if suffix[1:].isalnum() and suffix.isascii() else "")
        manifest.checksums["track"] = checksum(source.track)
    if log is not None:
        manifest.log = "log.npz"
        manifest.checksums["data"] = digest({"states": log[0], "actions": log[1]})
    return manifest


def input_files(
    manifest: Manifest, config: Config, source: Source | None, log: Log | None
) -> dict[str, bytes]:
    """The copies of its inputs that a run folder keeps, by name."""
    files = {CONFIG: config.to_toml()}
    if manifest.track and source and source.track:
        files[manifest.track] = source.track.read_bytes()
    if manifest.log and log is not None:
        np.savez(buffer := io.BytesIO(), states=log[0], actions=log[1])
        files[manifest.log] = buffer.getvalue()
    return files


def checksum(path: Path) -> str:
    """The SHA-256 of a file."""
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _probe(task: Task) -> list[float]:
    system, rng = task.system, seeds.stream("probe")
    states = system.sample_starts(rng, 4)
    if not system.black_box:
        unit = rng.uniform(-1, 1, (len(states), len(system.actions))).astype(np.float32)
        states = system.advance(system.params, states, system.from_unit(unit))
    values = np.concatenate([states, system.constraint_values(states)], axis=1)
    return np.nan_to_num(values).ravel().tolist()


@dataclass(frozen=True)
class Run:
    """A run folder. Opening one reads data and never runs code."""

    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: str | Path) -> "Run":
        path = Path(folder, MANIFEST)
        if not path.parent.is_dir():
            raise InputError(f"There is no run folder at {folder}.")
        if not path.exists():
            raise InputError(f"{folder} is not a run folder: it has no {MANIFEST}.")
        content = read_json(path)
        if content.get("format") != FORMAT:
            raise InputError(
                f"{path} has format {content.get('format')!r}, and this version of safeclone "
                f"reads format {FORMAT}."
            )
        try:
            return cls(Path(folder), Manifest.model_validate(content))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{path} is damaged: {first['loc'][0]}: {first['msg']}.") from error

    @classmethod
    def create(cls, folder: Path, manifest: Manifest, files: Mapping[str, bytes]) -> "Run":
        """Write a run's inputs. The manifest is first, so a killed start is known as a run."""
        write_json(folder / MANIFEST, manifest.model_dump())
        for name, content in files.items():
            write_atomically(folder / name, content)
        return cls(folder, manifest)

    def copies(self) -> dict[str, bytes]:
        """This run's copies of its inputs, for one that builds on it, such as a fine-tuning."""
        paths = filter(None, (self.folder / CONFIG, self.track, self.log))
        return {path.name: path.read_bytes() for path in paths}

    @property
    def finished(self) -> bool:
        return all((self.folder / name).is_file() for name in (POLICY, METRICS, REPORT))

    @cached_property
    def config(self) -> Config:
        return Config.read(self.folder / CONFIG)

    @cached_property
    def policy(self) -> Policy:
        return load_policy(self.folder)

    @property
    def track(self) -> Path | None:
        return self.folder / self.manifest.track if self.manifest.track else None

    @property
    def log(self) -> Path | None:
        return self.folder / self.manifest.log if self.manifest.log else None

    def require_same(self, manifest: Manifest) -> None:
        """Refuse to go on with other inputs than the run began with."""
        if changes := list(manifest.changes_from(self.manifest)):
            raise InputError(f"Cannot resume {self.folder}: {'; '.join(changes)}.")


def load_policy(path: Path) -> Policy:
    """The policy in a run folder, or in a policy file."""
    if not path.is_dir():
        return Policy.load(path)
    if not (path / POLICY).exists():
        raise InputError(
            f"{path} has no {POLICY}. If its training was cut short, finish it with --resume."
        )
    return Policy.load(path / POLICY)
