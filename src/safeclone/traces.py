"""Keep large traced programs between runs.

JAX's compile cache knows a program by its text, and tracing that text can take seconds. But a large
program is made of this library's code and a few small functions of the task. Those are quick to
trace, and so they make the key here.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import wraps
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import export
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from safeclone.atomic import write_atomically
from safeclone.errors import InputError, RunError

_PACKAGE = Path(__file__).parent


class _OpaqueError(Exception):
    """The trace does not show everything that the program depends on."""


def remembered(function: Callable[..., Any], essence: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, for use in `jit`, whose trace is kept in the compile cache if there is one.

    Args:
        function: gives arrays in plain tuples, lists and dicts. It cannot be differentiated.
        essence: takes the same arguments. It must call every function of the task that `function`
            calls, on the same shapes, and its results must depend on every number that it uses.
    """

    @wraps(function)
    def recall(*arguments: Any) -> Any:
        config = jax.config.values
        folder = config["jax_compilation_cache_dir"]
        if not (folder and Path(folder).is_dir() and config["jax_enable_compilation_cache"]):
            return function(*arguments)
        leaves, tree = jax.tree.flatten(arguments)
        try:
            parts = function.__qualname__, str(tree), _setup(), jax.make_jaxpr(essence)(*arguments)
            key = hashlib.sha256(repr(list(_content(parts))).encode()).hexdigest()
            path = Path(folder, f"trace-{key}")
            if not (stored := _read(path)):
                flat = jax.jit(lambda *leaves: function(*jax.tree.unflatten(tree, leaves)))
                stored = export.export(flat)(*map(jax.typeof, leaves)).serialize()
                with suppress(OSError, InputError, RunError):  # It is only a cache.
                    write_atomically(path, hashlib.sha256(stored).digest() + stored)
        # JAX refuses to store a call to Python, or to a kernel that its next version may lack.
        except (_OpaqueError, NotImplementedError, ValueError):
            return function(*arguments)
        return export.deserialize(stored).call(*leaves)

    return recall


def _read(path: Path) -> bytearray | None:
    with suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(content[32:]).digest() == content[:32]:
            return bytearray(content[32:])
    return None


def _setup() -> tuple[str, ...]:
    return _CODE, jax.default_backend(), repr(sorted(jax.config.values.items()))


def _code() -> str:
    """A checksum of this library's source, and of the versions of those that it traces."""
    checksum = hashlib.sha256(" ".join(map(version, ("jax", "jaxlib", "optax"))).encode())
    for path in sorted(_PACKAGE.rglob("*.py")):
        checksum.update(path.read_bytes())
    return checksum.hexdigest()


_CODE = _code()  # At import, since an upgrade may replace the files under a running process.


def _content(item: Any) -> Iterator[str]:
    """Text that differs if the computation does. JAX's own leaves the values of arrays out."""
    match item:
        case ClosedJaxpr():
            yield from _content(item.consts)
            yield from _program(item.jaxpr)
        case Jaxpr():
            yield from _program(item)
        case tuple() | list():
            yield f"{type(item).__name__} of {len(item)}"
            for part in item:
                yield from _content(part)
        case str():
            yield item
        case _ if hasattr(item, "__array__") and not isinstance(item, type):
            try:
                array = np.asarray(item)
            except TypeError as error:  # A random key, or a value that is still being traced.
                raise _OpaqueError from error
            yield f"{array.dtype}{array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}"
        case type() | jax.sharding.Mesh():
            yield repr(item)
        case _ if callable(item) or " at 0x" in repr(item):
            raise _OpaqueError
        case _:
            yield repr(item)


def _program(jaxpr: Jaxpr) -> Iterator[str]:
    numbers: dict[Any, int] = {}

    def named(atoms: Any) -> Iterator[str]:
        for atom in atoms:
            if isinstance(atom, Literal):
                yield from _content((atom.val, atom.aval))
            else:
                yield f"{numbers.setdefault(atom, len(numbers))} {atom.aval}"
        yield "end"

    yield from named([*jaxpr.constvars, *jaxpr.invars])
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        yield from named([*equation.invars, *equation.outvars])
        yield from _content(_parameters(equation))
    yield from named(jaxpr.outvars)


def _parameters(equation: JaxprEqn) -> Any:
    """A custom derivative is a Python function, and the key covers only this library's."""
    if equation.primitive.name != "custom_jvp_call":
        return sorted(equation.params.items())
    rule = equation.params["jvp_jaxpr_fun"].debug_info
    if not Path(rule.func_filename or "").is_relative_to(_PACKAGE):
        raise _OpaqueError
    return rule.func_src_info, equation.params["call_jaxpr"]
