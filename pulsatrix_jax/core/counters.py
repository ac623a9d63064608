"""Counters that cannot overflow."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from pulsatrix_jax.core.checks import MAX_SIZE


def saturating_add(count: Array, amount: Any) -> Array:
    """Add to an int32 count, which stops at 2**31 - 1."""
    return jnp.minimum(count, MAX_SIZE - amount) + amount
