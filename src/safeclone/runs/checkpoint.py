"""Save and restore any pytree of arrays, bit for bit."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from safeclone.atomic import write_atomically
from safeclone.errors import InputError
from safeclone.runs.folder import CHECKPOINTS

FORMAT = "safeclone-checkpoint-1"
KEPT = 2
Tree = TypeVar("Tree")


def save(path: Path, tree: Any) -> None:
    """Write the leaves of `tree` (NumPy and JAX arrays, JAX keys, numbers) to one file."""
    arrays, kinds = {}, {}
    for name, leaf in _named_leaves(tree).items():
        kinds[name] = _kind(leaf)
        leaf = jax.random.key_data(leaf) if kinds[name].startswith("key ") else leaf
        arrays[name] = np.asarray(leaf, order="C")
    described = json.dumps(kinds)
    metadata = {"format": FORMAT, "kinds": described, "sha256": digest(arrays, described)}
    write_atomically(path, safetensors.numpy.save(arrays, metadata))


def load(path: Path, like: Tree) -> Tree:
    """The tree in `path`. `like` gives the structure; shapes and types come from the file."""
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"The checkpoint {path} is damaged: {error}.") from error
    if metadata.get("format") != FORMAT:
        raise InputError(
            f"The checkpoint {path} has format {metadata.get('format')}, not {FORMAT}."
        )
    if metadata.get("sha256") != digest(arrays, metadata.get("kinds", "")):
        raise InputError(f"The checkpoint {path} is damaged: its checksum does not match.")
    names, kinds = list(_named_leaves(like)), json.loads(metadata["kinds"])
    if other := sorted(arrays.keys() ^ set(names)):
        raise InputError(f"The checkpoint {path} is of another kind of state, as {other[0]} shows.")
    leaves = [_restore(arrays[name], kinds[name]) for name in names]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def record(folder: Path, step: int, tree: Any) -> None:
    """Add a checkpoint to a run folder, and then drop all but the newest two."""
    save(folder / CHECKPOINTS / f"{step:09d}.safetensors", tree)
    for path in _recorded(folder)[:-KEPT]:
        path.unlink()


@contextmanager
def recording(folder: Path) -> Iterator[Callable[[int, Any], None]]:
    """Give a `record(step, tree)` that writes while work goes on, so `tree` must not be mutated.

    A failed write is raised by the next call, or at the end of the block.
    """
    pending: list[Future] = []

    def wait() -> None:
        if pending:
            pending.pop().result()

    def submit(step: int, tree: Any) -> None:
        wait()
        pending.append(writer.submit(record, folder, step, tree))

    with ThreadPoolExecutor(1, "checkpoint") as writer:
        yield submit
        wait()


def discard(folder: Path) -> None:
    """Delete the checkpoints of a run that has finished."""
    shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)


def latest(folder: Path, like: Tree) -> Tree:
    """The newest checkpoint in a run folder, or `like` if there is none."""
    paths = _recorded(folder)
    try:
        return load(paths[-1], like) if paths else like
    except InputError as error:
        origin = f"from {paths[-2].name}" if len(paths) > 1 else "from the start"
        raise InputError(f"{error} Delete that file to resume {origin}.") from error


def digest(arrays: dict[str, np.ndarray], text: str = "") -> str:
    """A checksum of named arrays, with their shapes and types."""
    checksum = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        checksum.update(f"{name} {array.dtype} {array.shape}".encode())
        checksum.update(array.ravel().view(np.uint8).data)
    return checksum.hexdigest()


def _recorded(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"{CHECKPOINTS}/[0-9]*.safetensors"))


def _named_leaves(tree: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _kind(leaf: Any) -> str:
    if isinstance(leaf, jax.Array):
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return f"key {jax.random.key_impl(leaf)}" if is_key else "jax"
    if isinstance(leaf, np.ndarray):
        return "numpy"
    return "scalar" if isinstance(leaf, np.generic) else "python"


def _restore(array: np.ndarray, kind: str) -> Any:
    match kind.split():
        case ["key", implementation]:
            return jax.random.wrap_key_data(jnp.asarray(array), impl=implementation)
        case ["jax"]:
            return jax.device_put(array)
        case ["scalar"]:
            return array[()]
        case ["python"]:
            return array.item()
    return array
