"""The policy file: tensors in safetensors, and everything else as JSON in its metadata."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic
import safetensors
import safetensors.numpy

from safeclone.errors import InputError
from safeclone.graph.core import Graph, Node
from safeclone.graph.program import Function, Program
from safeclone.signals import Signal

VERSION = 1
MAX_BYTES = 2**27
_KEY = "safeclone"  # One key only: safetensors writes several in an order that varies.

_Limit = Annotated[float, pydantic.Field(ge=-3.4028235e38, le=3.4028235e38)]


class _Strict(pydantic.BaseModel, extra="forbid", strict=True):
    pass


class _Function(_Strict):
    description: str
    inputs: list[tuple[str, str]]
    outputs: list[tuple[str, str]]
    nodes: list[tuple[str, int, tuple[int, ...], str]]
    output: int


class _Policy(_Strict):
    name: str
    low: list[_Limit]
    high: list[_Limit]
    act: _Function
    converters: dict[str, _Function]


class _Version(pydantic.BaseModel, strict=True):
    version: int


class _File(_Strict):
    version: int
    sha256: str
    policy: _Policy


def to_bytes(program: Program) -> bytes:
    """The content of the file. Equal programs give equal bytes."""
    tensors = {f"weights/{name}": array for name, array in program.weights.items()}
    for function in program.functions.values():
        tensors |= {f"constants/{name}": array for name, array in function.graph.constants.items()}
    policy = {
        "name": program.name,
        "low": program.low.tolist(),
        "high": program.high.tolist(),
        "act": _describe(program.act),
        "converters": {name: _describe(item) for name, item in program.converters.items()},
    }
    content = {"version": VERSION, "sha256": checksum(policy, tensors), "policy": policy}
    return safetensors.numpy.save(tensors, {_KEY: _canonical(content)})


def read(path: Path) -> Program:
    """The program in a file, after checking every part of it."""
    try:
        if not path.is_file():
            raise InputError("There is no such file.")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"It is larger than the limit of {MAX_BYTES >> 20} MiB.")
        return _read(path)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        cause = f"Its description is damaged at {place!r:.80}: {first['msg']}."
    except safetensors.SafetensorError as error:
        cause = f"It is truncated, damaged or not a safetensors file ({str(error)!r:.200})."
    except (InputError, OSError) as error:
        cause = str(error)
    raise InputError(f"Cannot load the policy {path}. {cause}")


def checksum(policy: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> str:
    """SHA-256 of the description, the tensors' names and shapes, and their values."""
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    digest = hashlib.sha256(_canonical([policy, shapes]).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].tobytes())
    return digest.hexdigest()


def _read(path: Path) -> Program:
    with safetensors.safe_open(path, "numpy") as file:
        text, names = (file.metadata() or {}).get(_KEY), file.keys()
        if text is None:
            raise InputError("It is a safetensors file, but holds no safeclone policy.")
        if (version := _Version.model_validate_json(text).version) != VERSION:
            raise InputError(f"It has format version {version}; this safeclone reads {VERSION}.")
        content = _File.model_validate_json(text)
        if any(file.get_slice(name).get_dtype() != "F32" for name in names):
            raise InputError("It has a tensor that is not float32.")
        try:
            tensors = {name: file.get_tensor(name) for name in names}
        except ValueError as error:
            raise InputError(f"It has a tensor of an impossible shape: {error}") from error
    policy = content.policy
    if checksum(policy.model_dump(), tensors) != content.sha256:
        raise InputError("It is damaged: the checksum does not match.")
    weights, constants = (
        {name.removeprefix(group): x for name, x in tensors.items() if name.startswith(group)}
        for group in ("weights/", "constants/")
    )
    program = Program(
        policy.name,
        _function(policy.act, constants),
        np.array(policy.low, np.float32),
        np.array(policy.high, np.float32),
        weights,
        {name: _function(item, constants) for name, item in policy.converters.items()},
    )
    program.check()
    return program


def _describe(function: Function) -> dict[str, Any]:
    return {
        "description": function.description,
        "inputs": [(signal.name, signal.unit) for signal in function.inputs],
        "outputs": [(signal.name, signal.unit) for signal in function.outputs],
        "nodes": function.graph.nodes,
        "output": function.graph.output,
    }


def _function(stored: _Function, constants: Mapping[str, np.ndarray]) -> Function:
    return Function(
        Graph(tuple(Node(*node) for node in stored.nodes), stored.output, constants),
        tuple(Signal(*signal) for signal in stored.inputs),
        tuple(Signal(*signal) for signal in stored.outputs),
        stored.description,
    )


def _canonical(content: Any) -> str:
    return json.dumps(content, sort_keys=True, separators=(",", ":"))
