"""A hash of the data that a function or another object holds, which its name does not show."""

import dataclasses
import functools
import hashlib
import inspect
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

MAX_DEPTH = 8


def fingerprint(value: Any) -> str:
    """A few characters that are the same in every process, or none if `value` holds nothing."""
    parts = list(_held(value, MAX_DEPTH))
    return _hashed(parts) if parts else ""


def digest(data: Any) -> str:
    """The same for an array, or for plain data."""
    return _hashed(_outline(data, MAX_DEPTH))


def _hashed(plain: Any) -> str:
    return hashlib.sha256(json.dumps(plain, default=str).encode()).hexdigest()[:12]


def _held(value: Any, depth: int) -> Iterator[Any]:
    """What a function closes over or reads from its module, or an object's attributes."""
    held: Any = ()
    if isinstance(value, functools.partial):
        held = value.func, value.args, value.keywords
    elif inspect.ismethod(value):
        held = (value.__self__,)
    elif inspect.isfunction(inner := inspect.unwrap(value)) and not is_library_function(value):
        variables = inspect.getclosurevars(inner)
        # A library's own constants are no setting, and may change with its version.
        read = {} if _is_installed(inner) else variables.globals
        held = *_used(variables.nonlocals), *_used(read), *(inner.__defaults__ or ())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        held = [getattr(value, f.name) for f in dataclasses.fields(value) if f.compare]
    elif not isinstance(value, type) and (not _is_installed(type(value)) or not callable(value)):
        held = (
            _used(getattr(value, "__dict__", {})) if depth == MAX_DEPTH or callable(value) else ()
        )
    for item in held:
        yield _outline(item, depth - 1)


def _used(variables: Mapping[str, Any]) -> list[Any]:
    return [value for _, value in sorted(variables.items()) if not inspect.ismodule(value)]


def _outline(value: Any, depth: int) -> Any:
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if isinstance(value, jax.Array | np.ndarray | np.generic) and value.dtype != object:
        array = np.asarray(value)
        return str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).hexdigest()
    if isinstance(value, int | float | complex | str | bytes | None):
        return value
    if not depth:
        return None
    if isinstance(value, Mapping):
        return sorted(((str(k), _outline(item, depth - 1)) for k, item in value.items()), key=str)
    if isinstance(value, tuple | list):
        return [_outline(item, depth - 1) for item in value]
    return getattr(value, "__name__", type(value).__name__), list(_held(value, depth))


def is_library_function(value: Any) -> bool:
    """Whether an installed package offers this very function, which its name then identifies."""
    module = sys.modules.get(getattr(value, "__module__", ""))
    return _is_installed(value) and getattr(module, getattr(value, "__name__", ""), None) is value


def _is_installed(value: Any) -> bool:
    name = getattr(value, "__module__", None) or ""
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    return "-packages" in path or name.partition(".")[0] in {
        "pulsatrix_jax",
        *sys.stdlib_module_names,
    }
