"""A policy as a folder of C: a header, the code, and test vectors.

Text from the user or from a policy file reaches C only in comments, through `_comment`, and in
names, which are reduced to letters, digits and underscores.
"""

import hashlib
import os
import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np

from safeclone import seeds
from safeclone.errors import InputError
from safeclone.export import c_code, files
from safeclone.graph.core import Tensors
from safeclone.graph.program import Function, Program, check_identifier
from safeclone.signals import Signal

_CASES = 16


class _Side(NamedTuple):
    """A function's inputs or outputs: the macro that counts them, and a constant and note each."""

    count_macro: str
    entries: list[tuple[str, str]]


class _CFunction(NamedTuple):
    name: str
    description: str
    signature: str
    inputs: _Side
    outputs: _Side
    body: str
    cases: np.ndarray


def export(program: Program, folder: Path, prefix: str) -> list[Path]:
    """Write the three files, or none if that would replace one that safeclone did not write."""
    check_identifier(prefix, "The prefix")
    paths = [folder / f"{prefix}{ending}" for ending in (".h", ".c", "_test.c")]
    for path in paths:
        if os.path.lexists(path) and not _is_ours(path):
            raise InputError(
                f"{path} exists, and is not an unchanged export from safeclone. "
                "Move it, or choose another folder or prefix."
            )
    for path, text in zip(paths, _render(program, prefix), strict=True):
        files.write(path, _stamped(text.encode()))
    return paths


def _stamped(content: bytes) -> bytes:
    digest = hashlib.sha256(content).hexdigest()[:16]
    return files.C_STAMP + f" Do not edit. Checksum: {digest} */\n".encode() + content


def _is_ours(path: Path) -> bool:
    try:
        content = path.read_bytes().replace(b"\r\n", b"\n") if path.is_file() else b""
    except OSError:
        return False
    return content == _stamped(content.partition(b"\n")[2])


def _render(program: Program, prefix: str) -> list[str]:
    tables = c_code.Tables()
    functions = _functions(program, prefix, tables)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("safeclone.export"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(comment=_comment, initialiser=c_code.initialiser)
    definitions = [*_helpers("".join(item.body for item in functions)), *tables.definitions]
    return [
        environment.get_template(f"{template}.jinja").render(
            name=program.name, prefix=prefix, functions=functions, definitions=definitions
        )
        for template in ("header.h", "source.c", "test.c")
    ]


def _functions(program: Program, prefix: str, tables: c_code.Tables) -> list[_CFunction]:
    counts = {name: files.c_count_macros(prefix, name) for name in program.functions}
    taken = {macro for macros in counts.values() for macro in macros}

    def side(count: str, stem: str, signals: Sequence[Signal], limits: Sequence[str] = ()) -> _Side:
        entries = []
        for index, signal in enumerate(signals):
            words = re.findall(r"[A-Za-z0-9]+", signal.name[:40]) or [str(index)]
            constant = "_".join([prefix, stem, *words]).upper()
            while constant in taken:
                constant += f"_{index}"
            taken.add(constant)
            unit = f" [{signal.unit}]" if signal.unit else ""
            entries.append((constant, signal.name + unit + (limits[index] if limits else "")))
        return _Side(count, entries)

    limits = [f", from {a!s} to {b!s}" for a, b in zip(program.low, program.high, strict=True)]
    functions = []
    for name, function in program.functions.items():
        acts = name == "act"
        source, target = ("state", "action") if acts else ("in", "out")
        stem, weights = ("", program.weights) if acts else (f"{name}_", {})
        fixed = function.graph.fixed_values(weights)
        functions.append(
            _CFunction(
                f"{prefix}_{name}",
                "The action for a raw state, within its limits." if acts else function.description,
                f"int {prefix}_{name}(const float *{source}, float *{target})",
                side(counts[name][0], stem + source, function.inputs),
                side(counts[name][1], stem + target, function.outputs, limits if acts else ()),
                c_code.body(function.graph, fixed, tables, source, target),
                _cases(function, weights, program.high - program.low if acts else None),
            )
        )
    return functions


def _cases(function: Function, weights: Tensors, ranges: np.ndarray | None) -> np.ndarray:
    """Rows of inputs, outputs and tolerances, from small inputs to ones that saturate.

    An input is left out if a change as small as rounding moves the result, as at a jump.
    """
    rng, shape = seeds.stream("test vectors"), (8 * _CASES, len(function.inputs))
    inputs = rng.standard_normal(shape) * np.resize([0.1, 0.3, 1, 10], (shape[0], 1))
    inputs[::3] = np.abs(inputs[::3])
    inputs[0, 0] = np.nan
    shaken = (inputs + 1e-6 * (1 + np.abs(inputs)) * rng.uniform(-1, 1, (4, *shape))).astype("f")
    inputs, (outputs, *nearby) = shaken[0], function(shaken, weights)
    tolerance = 1e-3 * np.fmax(np.abs(outputs), 1) if ranges is None else 1e-4 * ranges
    tolerance = np.broadcast_to(tolerance, outputs.shape)
    keep = (np.abs(np.array(nearby) - outputs) <= tolerance / 4).all(axis=(0, 2))
    keep[0] = True
    return np.hstack([inputs, outputs, tolerance])[keep][:_CASES]


def _helpers(code: str) -> list[str]:
    """The helper functions that `code` calls, directly or through a later helper."""
    text = (resources.files("safeclone.export") / "templates/helpers.c").read_text("utf-8")
    used: list[str] = []
    for helper in reversed(text.strip().split("\n\n")):
        [name] = re.findall(r"static inline \w+ (\w+\()", helper)
        if name in code or any(name in caller for caller in used):
            used.insert(0, helper)
    return used


def _comment(text: str) -> str:
    """Text that cannot end a comment, open one, or form a trigraph."""
    visible = "".join(char if char.isprintable() else f"<U+{ord(char):04X}>" for char in text)
    return re.sub(r"\*(?=/)|/(?=\*)|\?(?=\?)", r"\g<0> ", visible)
