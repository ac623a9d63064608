"""The NaN that stands for bad or missing data, which must not trip `jax_debug_nans` by itself."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def nan_unless(ok: ArrayLike, values: ArrayLike) -> Array:
    """Return `values` where `ok`, and NaN elsewhere."""
    with jax.debug_nans(False):  # Without jit, the unused NaN would be the result of an operation.
        return jnp.where(ok, values, jnp.nan)


def is_debugging_nans() -> bool:
    """Whether `jax_debug_nans` is on. It is no part of jit's cache key."""
    return jax.config.jax_debug_nans  # type: ignore[attr-defined]


def mean_if_any(total: Array, count: Array) -> Array:
    """`total / count`. The mean of nothing is NaN, or -inf under `jax_debug_nans`."""
    count = count.astype(total.dtype)
    mean = total / jnp.where(count > 0, count, 1)
    return jnp.where(count > 0, mean, -jnp.inf if is_debugging_nans() else jnp.nan)
