"""The input check that the losses share."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from pulsatrix_jax.core import checks


def aligned(mask: Any, **per_sample: Any) -> list[Array]:
    """Return the arrays, which must share one shape, in float32 or wider and 0 outside `mask`.

    Values of shape `[n, 1]` against targets of shape `[n]` would otherwise broadcast silently.
    """
    shape = checks.as_array(*next(iter(per_sample.items()))).shape
    arrays = [jnp.asarray(checks.check_shape(name, x, shape)) for name, x in per_sample.items()]
    dtype = jnp.float64 if any(x.dtype == jnp.float64 for x in arrays) else jnp.float32
    real = True if mask is None else checks.check_flags("mask", mask, shape)
    return [jnp.where(real, x.astype(dtype), 0) for x in arrays]
