"""The conventions that all estimators share: input checks, masking, precision and gradients."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from pulsatrix_jax.core import checks
from pulsatrix_jax.core.trees import following
from pulsatrix_jax.returns.recurrence import solve

R = TypeVar("R")


class Steps(NamedTuple):
    """Inputs in one float dtype. Rows outside the mask hold zeros."""

    rewards: Array
    next_values: Array  # 0 after a termination
    continues: Array  # whether the next row is real and belongs to the same episode
    gamma: Array
    differentiable: bool

    def solve(self, delta: Array, decay: Array) -> Array:
        """`x[t] = delta[t] + decay[t] * x[t + 1]`, within each trace."""
        return solve(delta, decay, self.continues, self.differentiable)


def td_error(steps: Steps, values: Array) -> Array:
    """The one-step error of `values`."""
    return steps.rewards + steps.gamma * steps.next_values - values


def importance_ratio(behavior_log_probs: Array, target_log_probs: Array) -> Array:
    """Target over behaviour probability, kept finite so that clipping it has a gradient of 0."""
    return jnp.exp(jnp.minimum(target_log_probs - behavior_log_probs, 80.0))


def estimate(
    formula: Callable[..., R],
    *,
    per_step: dict[str, Any],
    flags: tuple[Any, Any, Any],
    coefficients: dict[str, Any],
    stop_gradient: bool,
    static: tuple[Any, ...] = (),
) -> R:
    """Check an estimator's inputs, then call `formula(steps, *static, **the_other_inputs)`.

    `per_step` arrays have the shape of its "rewards", and `coefficients` that shape or none.
    `flags` are `(terminated, truncated, mask)`.
    """
    shape = checks.view_array("rewards", per_step["rewards"]).shape
    if not shape or not shape[0]:
        raise ValueError(f"rewards: expected at least one step on axis 0, got shape {shape}")
    per_step = {name: checks.check_shape(name, x, shape) for name, x in per_step.items()}
    coefficients = {
        name: checks.check_shape(name, x, (), shape) for name, x in coefficients.items()
    }
    terminated, truncated, mask = flags
    terminated = checks.check_flags("terminated", terminated, shape, ())
    truncated = checks.check_flags("truncated", truncated, shape, ())
    mask = None if mask is None else checks.check_flags("mask", mask, shape)
    return _run(formula, static, stop_gradient, per_step, coefficients, terminated, truncated, mask)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    formula: Callable[..., R],
    static: tuple[Any, ...],
    stop_gradient: bool,
    per_step: dict[str, Array],
    coefficients: dict[str, Array],
    terminated: Array,
    truncated: Array,
    mask: Array | None,
) -> R:
    dtype = jnp.float64 if any(x.dtype == jnp.float64 for x in per_step.values()) else jnp.float32
    inputs = {name: x.astype(dtype) for name, x in (per_step | coefficients).items()}
    if stop_gradient:
        inputs = lax.stop_gradient(inputs)

    continues = jnp.broadcast_to(~(terminated | truncated), inputs["rewards"].shape)
    if mask is None:
        continues = continues.at[-1].set(False)
    else:
        continues &= mask & following(mask)
        # Clearing the inputs, not the outputs, keeps NaN in padding out of the gradients too.
        inputs = {name: jnp.where(mask, x, 0) if x.ndim else x for name, x in inputs.items()}
    steps = Steps(
        rewards=inputs.pop("rewards"),
        next_values=jnp.where(terminated, 0, inputs.pop("next_values")),
        continues=continues,
        gamma=inputs.pop("gamma"),
        differentiable=not stop_gradient,
    )
    return formula(steps, *static, **inputs)
