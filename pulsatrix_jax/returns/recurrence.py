"""The backward recurrence under every estimator.

    x[t] = delta[t] + decay[t] * x[t + 1]    where continues[t], and delta[t] elsewhere

`continues` is separate from `decay` because 0 * NaN is NaN, and because a decay of 0 still has a
gradient. Time is axis 0. `decay` is a scalar or has the shape of `delta`.
"""

from jax import Array

from pulsatrix_jax.core.tuning.recurrence import solve_fastest


def solve(delta: Array, decay: Array, continues: Array, differentiable: bool = True) -> Array:
    """Solve the recurrence backwards in time.

    Args:
        delta: `[T, ...]`.
        decay: A scalar or `[T, ...]`.
        continues: Bools `[T, ...]`: whether `x[t]` depends on `x[t + 1]`.
        differentiable: Whether gradients are needed. Without them it is a little faster.

    Returns:
        `x`, `[T, ...]`.
    """
    return solve_fastest(delta, decay, continues, differentiable)
