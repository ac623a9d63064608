"""What the losses share: their input check, and the one-step target."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from pulsatrix_jax.core import checks
from pulsatrix_jax.core.trees import widen


def aligned(mask: ArrayLike | None, **per_sample: ArrayLike) -> list[Array]:
    """Return the arrays, which must share one shape, in float32 or wider and 0 outside `mask`.

    Values of shape `[n, 1]` against targets of shape `[n]` would otherwise broadcast silently.
    """
    shape = checks.view_array(*next(iter(per_sample.items()))).shape
    real = True if mask is None else checks.check_flags("mask", mask, shape)
    return [
        jnp.where(real, widen(checks.check_shape(name, x, shape)), 0)
        for name, x in per_sample.items()
    ]


def bootstrapped(rewards: Array, discounts: Array, next_values: Array) -> Array:
    """The TD target `rewards + discounts * next_values`. A discount of 0 ignores a NaN value."""
    return lax.stop_gradient(rewards + discounts * jnp.where(discounts == 0, 0, next_values))
