"""Sine and cosine that vectorise. On a CPU, XLA's own are most of a classic control step."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pulsatrix_jax.core.tuning.switches import workaround

# A quarter turn as three floats, the first two so short that their multiples are exact.
_HIGH = round(math.pi / 2 * 2**7) / 2**7
_MIDDLE = round((math.pi / 2 - _HIGH) * 2**18) / 2**18
_QUARTER_TURN = (_HIGH, _MIDDLE, math.pi / 2 - _HIGH - _MIDDLE)


def _native(angle: Array) -> tuple[Array, Array]:
    return jnp.sin(angle), jnp.cos(angle)


@workaround(plain=_native)
@jax.jit
def sin_cos(angle: Array) -> tuple[Array, Array]:
    """Both, to float32's precision up to 10,000 radians, and to that of `angle` itself beyond."""
    if angle.dtype != jnp.float32:
        return _native(angle)
    return lax.platform_dependent(angle, cpu=_by_series, default=_native)


def sin(angle: Array) -> Array:
    return sin_cos(angle)[0]


def cos(angle: Array) -> Array:
    return sin_cos(angle)[1]


def _by_series(angle: Array) -> tuple[Array, Array]:
    quarters = lax.round(angle * (2 / math.pi), lax.RoundingMethod.TO_NEAREST_EVEN)
    rest = angle
    for part in _QUARTER_TURN:
        rest -= quarters * part
    rest = rest.clip(-1, 1)
    square = rest * rest

    def taylor(first: int) -> Array:
        terms = [(-1) ** n / math.factorial(first + 2 * n) for n in range(5)]
        total = jnp.full_like(square, terms.pop())
        for term in reversed(terms):
            total = total * square + term
        return total

    sin, cos = rest * taylor(1), taylor(0)
    quadrant = quarters.astype(np.int32)
    sin, cos = jnp.where(quadrant & 1 > 0, cos, sin), jnp.where(quadrant & 1 > 0, -sin, cos)
    return jnp.where(quadrant & 2 > 0, -sin, sin), jnp.where(quadrant & 2 > 0, -cos, cos)
