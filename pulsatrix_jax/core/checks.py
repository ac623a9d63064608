"""Input checks.

Shapes and dtypes are known while tracing, so they always raise `ValueError`. Values are checked
by `require`, which raises on concrete ones and hands back a mask for traced ones.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pulsatrix_jax.core.messages import report_unless
from pulsatrix_jax.core.names import simplify_name
from pulsatrix_jax.core.types import PyTree, Shape

MAX_SIZE = 2**31 - 1
_SPELLED_TYPES = {"int": int, "float": float, "tuple[int, ...]": tuple[int, ...]} | {
    spelling.format(kind.__name__): kind | None
    for kind in (int, float)
    for spelling in ("{} | None", "Optional[{}]")
}


def is_concrete(tree: PyTree) -> bool:
    """Whether no leaf is a tracer. Values that a traced function closes over are concrete."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def view_array(name: str, value: Any) -> Any:
    """Read `value` as an array of numbers, to inspect. A concrete one stays concrete."""
    if isinstance(value, jax.Array):
        return value
    if not is_concrete(value):
        return jnp.asarray(value)
    array = np.asarray(value)
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise ValueError(f"{name}: expected numbers, got {value!r:.80}")
    return array


def as_array(name: str, value: Any) -> Any:
    """`view_array`, for a value that goes on to JAX.

    JAX reads a NumPy array later and without a copy, when the caller may have refilled it, and
    wraps 64-bit integers round to 32 bits. So this copies, and refuses integers that do not fit.
    """
    array = view_array(name, value)
    if isinstance(array, jax.Array):
        return array
    if array.dtype.kind in "iu" and array.dtype.itemsize == 8:
        check_fits(name, array, jax.dtypes.canonicalize_dtype(array.dtype))
    return array.copy()


def as_arrays(name: str, tree: PyTree) -> PyTree:
    """Pass each NumPy leaf of a pytree through `as_array`."""
    return jax.tree.map(
        lambda x: as_array(name, x) if isinstance(x, np.ndarray | np.generic) else x, tree
    )


def check_fits(name: str, integers: np.ndarray, dtype: Any) -> None:
    """Raise `ValueError` unless an integer `dtype` can hold all of these."""
    if integers.size and not np.can_cast(integers.dtype, dtype):
        low, high = _limits(dtype)
        ends = (integers.min(), integers.max()) if integers.ndim else (integers,)
        for value in map(int, ends):
            if not low <= value <= high:
                raise ValueError(
                    f"{name}: expected whole numbers that fit {np.dtype(dtype)}, got {value:,}; "
                    "give larger ones as floats"
                )


@functools.cache
def _limits(dtype: Any) -> tuple[int, int]:
    return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max


def keep_concrete(array: Any) -> Any:
    """Move a concrete array to NumPy, since under `jit` any JAX operation on it gives a tracer."""
    return np.asarray(array) if is_concrete(array) else array


def evaluate_if_concrete(*inputs: PyTree) -> contextlib.AbstractContextManager[None]:
    """A context in which JAX operations on concrete inputs stay concrete, even under `jit`."""
    return jax.ensure_compile_time_eval() if is_concrete(inputs) else contextlib.nullcontext()


def require(name: str, expected: str, holds: Callable[..., Any], value: Any, *context: Any) -> Any:
    """Check `holds(value, *context)` elementwise, and return where it is true.

    Concrete arguments are checked with NumPy, and a failure raises `ValueError`. For traced ones
    the caller must neutralise the failures, and the message appears only under `checkified`.
    `holds` must use operators and array methods alone, so that it serves both.
    """
    message = f"{name}: expected {expected}"
    if is_concrete((value, context)):
        value = np.asarray(value)
        with np.errstate(invalid="ignore"):
            ok = np.asarray(holds(value, *map(np.asarray, context)))
        if not ok.all():
            culprit = np.broadcast_to(value, ok.shape + value.shape[ok.ndim :])[~ok][0]
            raise ValueError(f"{message}, got {culprit!s}")
        return ok
    ok = holds(jnp.asarray(value), *map(jnp.asarray, context))
    report_unless(ok.all(), message)
    return ok


def check_size(name: str, value: Any, low: int = 1, high: int = MAX_SIZE) -> int:
    """Return a static size as an `int`. Whole floats such as `1e6` are accepted."""
    if type(value) is not int:
        if not is_concrete(value):
            raise ValueError(
                f"{name}: expected a static number, since it fixes a shape; it is traced"
            )
        array = np.asarray(value)
        if array.shape or array.dtype.kind not in "iuf" or not float(array).is_integer():
            raise ValueError(f"{name}: expected a whole number, got {value!r}")
        value = int(array)
    if not low <= value <= high:
        bound = f"at least {low:,}" if value < low else f"at most {high:,}"
        raise ValueError(f"{name}: expected {bound}, got {value:,}")
    return value


def check_sizes(name: str, values: Any, low: int = 1) -> Shape:
    """Return one size, or a sequence of them, as a tuple."""
    return tuple(check_size(name, n, low) for n in (values if np.iterable(values) else [values]))


def normalize_sizes(node: Any, *names: str) -> None:
    """Pass static fields of a frozen dataclass through `check_size`, from `__post_init__`."""
    for name in names:
        object.__setattr__(node, name, check_size(name, getattr(node, name)))


def check_divides(name: str, parts: int, whole: int) -> None:
    """Raise `ValueError` unless `whole` splits evenly into `parts`."""
    if whole % parts:
        raise ValueError(f"{name}: expected a divisor of {whole:,}, got {parts:,}")


def check_shape(name: str, value: Any, *allowed: Shape) -> Any:
    """Return `as_array(value)` if it has one of the allowed shapes."""
    return as_array(name, _with_shape(name, view_array(name, value), allowed))


def _with_shape(name: str, array: Any, allowed: tuple[Shape, ...]) -> Any:
    if array.shape not in allowed:
        expected = " or ".join(map(str, dict.fromkeys(allowed)))
        raise ValueError(f"{name}: expected shape {expected}, got {array.shape}")
    return array


def declared_type(field: dataclasses.Field[Any]) -> Any:
    """A field's type. A number's is seen even under `from __future__ import annotations`."""
    return _SPELLED_TYPES.get(field.type, Any) if isinstance(field.type, str) else field.type


def check_number_fields(node: Any, batch_shape: Shape, advice: str) -> None:
    """Check that the fields of a dataclass that are declared as numbers hold one each."""
    for field in dataclasses.fields(node):
        value = getattr(node, field.name)
        if not field.metadata.get("pytree_node", True):
            continue
        if isinstance(value, np.ndarray):
            as_array(field.name, value)
        if value is not None and declared_type(field) in (int, float, int | None, float | None):
            shape = as_array(field.name, value).shape
            if shape != batch_shape:
                raise ValueError(
                    f"{field.name}: expected shape {batch_shape}, got {shape}; {advice}"
                )


def check_outputs(name: str, outputs: Any, *parts: str) -> tuple[Any, ...]:
    """Check that a user's function returned a tuple of these parts, and not an array of as many."""
    if not isinstance(outputs, tuple) or len(outputs) != len(parts):
        got = f"{len(outputs)} values" if isinstance(outputs, tuple) else "one value"
        raise ValueError(f"{name}: expected it to return ({', '.join(parts)}), got {got}")
    return outputs


def leading_shape(name: str, value: Any, item_shape: Shape) -> Shape:
    """Return the axes that `value` has in front of `item_shape`, with which it must end."""
    array = view_array(name, value)
    leading = array.shape[: max(array.ndim - len(item_shape), 0)]
    _with_shape(name, array, ((*leading, *item_shape),))
    return leading


def check_flags(name: str, value: Any, *allowed: Shape) -> Any:
    """Return flags, given as bools or as 0 and 1, as a bool array."""
    flags = check_shape(name, value, *allowed)
    if flags.dtype == bool:
        return flags
    require(name, "flags that are true or false, 1 or 0", lambda x: (x == 0) | (x == 1), flags)
    return keep_concrete(flags) != 0


def _check_concrete(expected: str, holds: Callable[[Any], Any]) -> Callable[..., None]:
    def check(**values: Any) -> None:
        for name, value in values.items():
            if type(value) in (int, float) and holds(value):
                continue  # The usual case, at a tenth of NumPy's cost.
            if is_concrete(value):
                require(name, expected, holds, view_array(name, value))

    return check


# Hyperparameters and physical constants: checked when concrete, trusted when traced.
check_fraction = _check_concrete("a value in [0, 1]", lambda x: (x >= 0) & (x <= 1))
"""Require each keyword argument to lie in [0, 1]."""
check_positive = _check_concrete("a finite value above 0", lambda x: (x > 0) & (x < math.inf))
"""Require each keyword argument to be finite and above 0."""
check_limit = _check_concrete("a value of 0 or more", lambda x: x >= 0)
"""Require each keyword argument to be 0 or more; infinity stands for no limit."""
check_threshold = _check_concrete("a value above 0, or inf for no limit", lambda x: x > 0)
"""Require each keyword argument to be above 0; infinity stands for no limit."""
check_non_negative = _check_concrete(
    "a finite value of 0 or more", lambda x: (x >= 0) & (x < math.inf)
)
"""Require each keyword argument to be finite, and 0 or more."""
check_finite = _check_concrete("a finite value", lambda x: abs(x) < math.inf)
"""Require each keyword argument to be finite."""
check_count = _check_concrete(
    f"a whole number from 1 to {MAX_SIZE:,}", lambda x: (x >= 1) & (x <= MAX_SIZE) & (x % 1 == 0)
)
"""Require each keyword argument to be a whole number above 0 that fits int32."""


def require_index(name: str, value: Any, count: int) -> Any:
    """`require` whole numbers from 0 to `count - 1`, held as integers, floats or bools."""
    is_float = jnp.issubdtype(value.dtype, jnp.floating)

    def holds(x: Any) -> Any:
        if x.dtype.itemsize < 4:  # `count` may not fit a narrow dtype.
            x = x.astype(np.float32 if is_float else np.int32)
        inside = (x >= 0) & (x < count)
        return inside & (x == x.round()) if is_float else inside

    return require(name, f"a whole number from 0 to {count - 1}", holds, value)


def match_name(kind: str, name: str, choices: Iterable[str]) -> str:
    """Return the choice that equals `name`, whatever its case, hyphens and underscores."""
    choices = list(choices)
    for choice in choices:
        if simplify_name(choice) == simplify_name(name):
            return choice
    raise ValueError(f"unknown {kind} {name!r}; choose from {', '.join(choices)}")
