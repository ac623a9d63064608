"""Advantage estimators for actor-critic methods.

Time is axis 0 and any batch axes follow. `values[t]` is the value of `observation[t]`, and
`next_values[t]` that of `next_observation[t]`. A termination stops the bootstrap and the trace;
a truncation, the last row and the end of `mask` stop the trace only. Rows outside `mask` give 0.
Outputs carry no gradient unless `stop_gradient=False`.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pulsatrix_jax.core import checks
from pulsatrix_jax.core.moments import centre
from pulsatrix_jax.core.trees import following, widen
from pulsatrix_jax.returns.steps import Steps, estimate, importance_ratio, td_error


def gae(
    *,
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: ArrayLike,
    gae_lambda: ArrayLike,
    mask: ArrayLike | None = None,
    stop_gradient: bool = True,
) -> tuple[Array, Array]:
    """Generalized advantage estimation, GAE (Schulman et al. 2016).

    With the TD error `delta`:

        delta[t]      = rewards[t] + gamma * next_values[t] - values[t]
        advantages[t] = delta[t] + gamma * gae_lambda * advantages[t + 1]
        returns[t]    = values[t] + advantages[t]

    Args:
        rewards: `[T, ...]`, with time first.
        values: The value of each step's observation, `[T, ...]`.
        next_values: The value of each step's next observation, `[T, ...]`.
        terminated: Bools `[T, ...]`, or one for all. Stops the bootstrap and the trace.
        truncated: Bools `[T, ...]`, or one for all. Stops the trace, but still bootstraps.
        gamma: The discount factor, in [0, 1]: a scalar or `[T, ...]`.
        gae_lambda: The trace decay, in [0, 1]: a scalar or `[T, ...]`.
        mask: Bools `[T, ...]`, false on padding, which gives 0.
        stop_gradient: Whether the outputs carry no gradient.

    Returns:
        `(advantages, returns)`, each `[T, ...]`.

    >>> advantages, returns = gae(
    ...     rewards=[1.0, 1.0], values=[0.0, 0.0], next_values=[0.0, 50.0],
    ...     terminated=[False, True], truncated=[False, False], gamma=0.5, gae_lambda=1.0)
    >>> advantages.tolist()
    [1.5, 1.0]
    """
    checks.check_fraction(gamma=gamma, gae_lambda=gae_lambda)
    return estimate(
        _gae,
        per_step={"rewards": rewards, "values": values, "next_values": next_values},
        flags=(terminated, truncated, mask),
        coefficients={"gamma": gamma, "gae_lambda": gae_lambda},
        stop_gradient=stop_gradient,
    )


def _gae(steps: Steps, values: Array, gae_lambda: Array) -> tuple[Array, Array]:
    advantages = steps.solve(td_error(steps, values), steps.gamma * gae_lambda)
    return advantages, values + advantages


def vtrace(
    *,
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    behavior_log_probs: ArrayLike,
    target_log_probs: ArrayLike,
    gamma: ArrayLike,
    rho_bar: ArrayLike = 1.0,
    c_bar: ArrayLike = 1.0,
    lambda_: ArrayLike = 1.0,
    mask: ArrayLike | None = None,
    stop_gradient: bool = True,
) -> tuple[Array, Array]:
    """V-trace advantages and value targets, for off-policy data (Espeholt et al. 2018).

    With the TD error `delta` of `gae`:

        ratio[t]      = exp(target_log_probs[t] - behavior_log_probs[t])
        rho[t], c[t]  = min(rho_bar, ratio[t]), lambda_ * min(c_bar, ratio[t])
        x[t]          = rho[t] * delta[t] + gamma * c[t] * x[t + 1]
        returns[t]    = values[t] + x[t]
        v_next[t]     = lambda_ * returns[t + 1] + (1 - lambda_) * next_values[t]
        advantages[t] = rho[t] * (rewards[t] + gamma * v_next[t] - values[t])

    Where the trace stops, `v_next[t]` is `next_values[t]` alone.

    Args:
        rewards: `[T, ...]`, with time first.
        values: The value of each step's observation, `[T, ...]`.
        next_values: The value of each step's next observation, `[T, ...]`.
        terminated: Bools `[T, ...]`, or one for all. Stops the bootstrap and the trace.
        truncated: Bools `[T, ...]`, or one for all. Stops the trace, but still bootstraps.
        behavior_log_probs: The behaviour policy's log-probability of each action, `[T, ...]`.
        target_log_probs: The target policy's log-probability of each action, `[T, ...]`.
        gamma: The discount factor, in [0, 1]: a scalar or `[T, ...]`.
        rho_bar: Clips the importance ratio that weights TD errors: a scalar or `[T, ...]`.
        c_bar: Clips the importance ratio in the trace: a scalar or `[T, ...]`.
        lambda_: The trace decay, in [0, 1]: a scalar or `[T, ...]`.
        mask: Bools `[T, ...]`, false on padding, which gives 0.
        stop_gradient: Whether the outputs carry no gradient.

    Returns:
        `(advantages, returns)`, each `[T, ...]`.
    """
    checks.check_fraction(gamma=gamma, lambda_=lambda_)
    checks.check_limit(rho_bar=rho_bar, c_bar=c_bar)
    return estimate(
        _vtrace,
        per_step={
            "rewards": rewards,
            "values": values,
            "next_values": next_values,
            "behavior_log_probs": behavior_log_probs,
            "target_log_probs": target_log_probs,
        },
        flags=(terminated, truncated, mask),
        coefficients={"gamma": gamma, "rho_bar": rho_bar, "c_bar": c_bar, "lambda_": lambda_},
        stop_gradient=stop_gradient,
    )


def _vtrace(
    steps: Steps,
    values: Array,
    behavior_log_probs: Array,
    target_log_probs: Array,
    rho_bar: Array,
    c_bar: Array,
    lambda_: Array,
) -> tuple[Array, Array]:
    ratio = importance_ratio(behavior_log_probs, target_log_probs)
    rho, c = jnp.minimum(rho_bar, ratio), lambda_ * jnp.minimum(c_bar, ratio)
    delta = td_error(steps, values)
    returns = values + steps.solve(rho * delta, steps.gamma * c)
    correction = jnp.where(steps.continues, following(returns) - steps.next_values, 0)
    return rho * (delta + steps.gamma * lambda_ * correction), returns


def standardize(advantages: ArrayLike, mask: ArrayLike | None = None) -> Array:
    """Normalise advantages to mean 0 and standard deviation 1.

    Args:
        advantages: Of any shape. The statistics span all axes, and all shards inside `shard`.
        mask: Bools of the same shape: the entries that count. The others give 0.

    Returns:
        An array of the same shape, which is all 0 if the values are equal.
    """
    advantages = widen(checks.as_array("advantages", advantages))
    if mask is not None:
        mask = jnp.ravel(checks.check_flags("mask", mask, advantages.shape))
    *_, centred, variance = centre(advantages.ravel(), mask)
    return (centred / jnp.sqrt(variance + 1e-16)).reshape(advantages.shape)
