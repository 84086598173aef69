"""Run exported policies from Python, without JAX. Both controllers take one state or a batch."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from safeclone.errors import InputError, RunError, unknown
from safeclone.export import files
from safeclone.graph.rows import on_rows

_BATCH = """
#include <stddef.h>
const int inputs = {0}, outputs = {1};
void batch(const float *in, float *out, size_t count) {{
    for (size_t row = 0; row < count; ++row) {2}(in + row * inputs, out + row * outputs);
}}
"""


def onnx_controller(path: str | os.PathLike[str]) -> Callable[[ArrayLike], np.ndarray]:
    """The policy or converter in an ONNX file, run by onnxruntime on one thread."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    try:
        # Given bytes, a model has no folder in which to find further files.
        content = Path(path).read_bytes()
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no other base class.
        raise InputError(f"Cannot load the ONNX model {path}: {error}") from error
    ports = [*session.get_inputs(), *session.get_outputs()]
    names = tuple(port.name for port in ports)
    if names not in files.ONNX_PORTS.values() or any(len(port.shape) != 2 for port in ports):
        raise InputError(f"{path} is not a policy: it must map a batch `state` to `action`.")
    return lambda states: on_rows(
        lambda rows: session.run(None, {names[0]: rows})[0], states, ports[0].shape[1]
    )


def c_controller(
    folder: str | os.PathLike[str],
    prefix: str | None = None,
    *,
    function: str = "act",
    flags: Sequence[str] = ("-O2",),
) -> Callable[[ArrayLike], np.ndarray]:
    """Compile the C in `folder` with `$CC` or `cc`, and call it. Use only C that you trust.

    A call that reports a failure gives a row of NaNs, as in JAX and ONNX.

    Args:
        prefix: needed only if the folder holds several policies.
        function: `act`, or the name of a converter.
    """
    folder = Path(folder).resolve()
    prefix = _prefix(folder, prefix)
    macros = files.c_count_macros(prefix, function)
    if f"#define {macros[0]} ".encode() not in (folder / f"{prefix}.h").read_bytes():
        raise InputError(f"{folder / prefix}.h has no function {function!r}.")
    library = _compile(folder, prefix, _BATCH.format(*macros, f"{prefix}_{function}"), flags)
    inputs, outputs = (ctypes.c_int.in_dll(library, name).value for name in ("inputs", "outputs"))
    library.batch.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
    library.batch.restype = None

    def run(rows: np.ndarray) -> np.ndarray:
        results = np.full((len(rows), outputs), np.nan, np.float32)
        library.batch(rows.ctypes.data, results.ctypes.data, len(rows))
        return results

    return lambda states: on_rows(run, states, inputs)


def _prefix(folder: Path, wanted: str | None) -> str:
    headers = (path for path in sorted(folder.glob("*.h")) if path.is_file())
    found = [path.stem for path in headers if path.read_bytes().startswith(files.C_STAMP)]
    if not found:
        raise InputError(f"{folder} holds no C exported by safeclone.")
    if wanted is None and len(found) > 1:
        raise InputError(f"{folder} holds several policies. Name a prefix: {', '.join(found)}.")
    if wanted is not None and wanted not in found:
        raise unknown("prefix", wanted, found)
    return wanted or found[0]


def _compile(folder: Path, prefix: str, driver: str, flags: Sequence[str]) -> ctypes.CDLL:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        source, library = Path(temporary, "batch.c"), Path(temporary, "policy.so")
        source.write_text(driver, "utf-8")
        command = [*compiler, "-std=c99", *flags, "-shared", "-fPIC", "-o", str(library)]
        command += ["-include", f"{folder / prefix}.h", str(source), f"{folder / prefix}.c", "-lm"]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise RunError(
                f"Cannot run the C compiler {compiler[0]!r}. Install one, or name it in CC."
            ) from error
        if done.returncode:
            raise InputError(f"{folder / prefix}.c does not compile:\n{done.stderr[:2000]}")
        return ctypes.CDLL(str(library))
