"""Multi-step targets for value functions, with the conventions of `advantages.py`.

In the equations, `G[t + 1]` stands for `next_values[t]` where the trace stops, and both are 0
after a termination.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from pulsatrix_jax.core import checks
from pulsatrix_jax.core.loops import scan
from pulsatrix_jax.core.trees import following
from pulsatrix_jax.core.tuning.fusion import materialize
from pulsatrix_jax.core.tuning.reductions import max_last
from pulsatrix_jax.returns.steps import Steps, estimate, importance_ratio, td_error


def lambda_returns(
    *,
    rewards: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: ArrayLike,
    lambda_: ArrayLike,
    mask: ArrayLike | None = None,
    stop_gradient: bool = True,
) -> Array:
    """TD(lambda) targets, or lambda-returns (Sutton 1988).

        G[t] = rewards[t] + gamma * ((1 - lambda_) * next_values[t] + lambda_ * G[t + 1])

    Args:
        rewards: `[T, ...]`, with time first.
        next_values: The value of each step's next observation, `[T, ...]`.
        terminated: Bools `[T, ...]`, or one for all. Stops the bootstrap and the trace.
        truncated: Bools `[T, ...]`, or one for all. Stops the trace, but still bootstraps.
        gamma: The discount factor, in [0, 1]: a scalar or `[T, ...]`.
        lambda_: The trace decay, in [0, 1]: a scalar or `[T, ...]`.
        mask: Bools `[T, ...]`, false on padding, which gives 0.
        stop_gradient: Whether the outputs carry no gradient.

    Returns:
        The targets `G`, `[T, ...]`.
    """
    checks.check_fraction(gamma=gamma, lambda_=lambda_)
    return estimate(
        _lambda_returns,
        per_step={"rewards": rewards, "next_values": next_values},
        flags=(terminated, truncated, mask),
        coefficients={"gamma": gamma, "lambda_": lambda_},
        stop_gradient=stop_gradient,
    )


def _lambda_returns(steps: Steps, lambda_: Array) -> Array:
    bootstrap = jnp.where(steps.continues, 1 - lambda_, 1) * steps.next_values
    return steps.solve(steps.rewards + steps.gamma * bootstrap, steps.gamma * lambda_)


def discounted_returns(
    *,
    rewards: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: ArrayLike,
    next_values: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    stop_gradient: bool = True,
) -> Array:
    """Monte Carlo returns: the discounted sum of the rewards to the end of the episode.

        G[t] = rewards[t] + gamma * G[t + 1]

    Args:
        rewards: `[T, ...]`, with time first.
        terminated: Bools `[T, ...]`, or one for all. Stops the bootstrap and the trace.
        truncated: Bools `[T, ...]`, or one for all. Stops the trace, but still bootstraps.
        gamma: The discount factor, in [0, 1]: a scalar or `[T, ...]`.
        next_values: Bootstrap values `[T, ...]`, read only where the trace stops. By default 0.
        mask: Bools `[T, ...]`, false on padding, which gives 0.
        stop_gradient: Whether the outputs carry no gradient.

    Returns:
        The returns `G`, `[T, ...]`.

    >>> discounted_returns(rewards=[1, 1, 1], terminated=[0, 1, 0], truncated=False, gamma=0.5)
    Array([1.5, 1. , 1. ], dtype=float32)
    """
    checks.check_fraction(gamma=gamma)
    if next_values is None:
        next_values = jnp.zeros(checks.view_array("rewards", rewards).shape, jnp.float32)
    return estimate(
        _discounted_returns,
        per_step={"rewards": rewards, "next_values": next_values},
        flags=(terminated, truncated, mask),
        coefficients={"gamma": gamma},
        stop_gradient=stop_gradient,
    )


def _discounted_returns(steps: Steps) -> Array:
    bootstrap = jnp.where(steps.continues, 0, steps.next_values)
    return steps.solve(steps.rewards + steps.gamma * bootstrap, steps.gamma)


def n_step_returns(
    *,
    rewards: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: ArrayLike,
    n: int,
    mask: ArrayLike | None = None,
    stop_gradient: bool = True,
) -> Array:
    """N-step bootstrapped returns.

    With `k = n`, or fewer if the trace stops first:

        G[t] = sum(gamma**i * rewards[t + i] for i < k) + gamma**k * next_values[t + k - 1]

    Args:
        rewards: `[T, ...]`, with time first.
        next_values: The value of each step's next observation, `[T, ...]`.
        terminated: Bools `[T, ...]`, or one for all. Stops the bootstrap and the trace.
        truncated: Bools `[T, ...]`, or one for all. Stops the trace, but still bootstraps.
        gamma: The discount factor, in [0, 1]: a scalar or `[T, ...]`.
        n: The most rewards before the bootstrap. It must be static.
        mask: Bools `[T, ...]`, false on padding, which gives 0.
        stop_gradient: Whether the outputs carry no gradient.

    Returns:
        The targets `G`, `[T, ...]`.
    """
    checks.check_fraction(gamma=gamma)
    return estimate(
        _n_step_returns,
        per_step={"rewards": rewards, "next_values": next_values},
        flags=(terminated, truncated, mask),
        coefficients={"gamma": gamma},
        stop_gradient=stop_gradient,
        static=(checks.check_size("n", n),),
    )


def _n_step_returns(steps: Steps, n: int) -> Array:
    # G[t] does not follow from G[t + 1], so all rows sum their own windows, last reward first.
    length = len(steps.rewards)
    n = min(n, length)
    padding = [(0, n - 1)] + [(0, 0)] * (steps.rewards.ndim - 1)
    tables = steps.rewards, steps.next_values, steps.continues, steps.gamma
    padded = [materialize(jnp.pad(x, padding)) if x.ndim else x for x in tables]

    def shifted(offset: Array | int) -> list[Array]:
        return [lax.dynamic_slice_in_dim(x, offset, length) if x.ndim else x for x in padded]

    def prepend(later: Array, offset: Array) -> tuple[Array, None]:
        rewards, next_values, continues, gamma = shifted(offset)
        return rewards + gamma * jnp.where(continues, later, next_values), None

    return scan(prepend, shifted(n - 1)[1], jnp.arange(n - 1, -1, -1), unroll=8)[0]


def q_lambda(
    *,
    rewards: ArrayLike,
    next_q_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: ArrayLike,
    lambda_: ArrayLike,
    mask: ArrayLike | None = None,
    stop_gradient: bool = True,
) -> Array:
    """Q(lambda) targets (Peng and Williams 1996): `lambda_returns` on the greedy next value.

    For Watkins's variant, pass a `lambda_[t]` that is 0 where the action at `t + 1` was not greedy.

    Args:
        rewards: `[T, ...]`, with time first.
        next_q_values: The Q-values of each step's next observation, `[T, ..., num_actions]`.
        terminated: Bools `[T, ...]`, or one for all. Stops the bootstrap and the trace.
        truncated: Bools `[T, ...]`, or one for all. Stops the trace, but still bootstraps.
        gamma: The discount factor, in [0, 1]: a scalar or `[T, ...]`.
        lambda_: The trace decay, in [0, 1]: a scalar or `[T, ...]`.
        mask: Bools `[T, ...]`, false on padding, which gives 0.
        stop_gradient: Whether the outputs carry no gradient.

    Returns:
        The targets, `[T, ...]`.
    """
    next_q_values = checks.view_array("next_q_values", next_q_values)
    shape = (*checks.view_array("rewards", rewards).shape, *(next_q_values.shape[-1:] or (1,)))
    next_q_values = jnp.asarray(checks.check_shape("next_q_values", next_q_values, shape))
    if stop_gradient:
        next_values = max_last(next_q_values)
    else:  # The gradient of max is NaN on a row that holds NaN, even if that row is unused.
        greedy = next_q_values.argmax(-1, keepdims=True)
        next_values = jnp.take_along_axis(next_q_values, greedy, -1)[..., 0]
    return lambda_returns(
        rewards=rewards,
        next_values=next_values,
        terminated=terminated,
        truncated=truncated,
        gamma=gamma,
        lambda_=lambda_,
        mask=mask,
        stop_gradient=stop_gradient,
    )


def retrace(
    *,
    rewards: ArrayLike,
    q_values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    behavior_log_probs: ArrayLike,
    target_log_probs: ArrayLike,
    gamma: ArrayLike,
    lambda_: ArrayLike = 1.0,
    mask: ArrayLike | None = None,
    stop_gradient: bool = True,
) -> Array:
    """Retrace targets for Q-values, from off-policy data (Munos et al. 2016).

        c[t] = min(1, exp(target_log_probs[t] - behavior_log_probs[t]))
        G[t] = rewards[t] + gamma * (next_values[t] + lambda_ * c[t+1] * (G[t+1] - q_values[t+1]))

    The last term is 0 where the trace stops.

    Args:
        rewards: `[T, ...]`, with time first.
        q_values: The Q-value of each action taken, `[T, ...]`.
        next_values: The target policy's expected Q-value at each next observation, `[T, ...]`.
        terminated: Bools `[T, ...]`, or one for all. Stops the bootstrap and the trace.
        truncated: Bools `[T, ...]`, or one for all. Stops the trace, but still bootstraps.
        behavior_log_probs: The behaviour policy's log-probability of each action, `[T, ...]`.
        target_log_probs: The target policy's log-probability of each action, `[T, ...]`.
        gamma: The discount factor, in [0, 1]: a scalar or `[T, ...]`.
        lambda_: The trace decay, in [0, 1]: a scalar or `[T, ...]`.
        mask: Bools `[T, ...]`, false on padding, which gives 0.
        stop_gradient: Whether the outputs carry no gradient.

    Returns:
        The targets `G`, `[T, ...]`.
    """
    checks.check_fraction(gamma=gamma, lambda_=lambda_)
    return estimate(
        _retrace,
        per_step={
            "rewards": rewards,
            "q_values": q_values,
            "next_values": next_values,
            "behavior_log_probs": behavior_log_probs,
            "target_log_probs": target_log_probs,
        },
        flags=(terminated, truncated, mask),
        coefficients={"gamma": gamma, "lambda_": lambda_},
        stop_gradient=stop_gradient,
    )


def _retrace(
    steps: Steps,
    q_values: Array,
    behavior_log_probs: Array,
    target_log_probs: Array,
    lambda_: Array,
) -> Array:
    c = jnp.minimum(1, importance_ratio(behavior_log_probs, target_log_probs))
    decay = steps.gamma * lambda_ * jnp.where(steps.continues, following(c), 0)
    return q_values + steps.solve(td_error(steps, q_values), decay)
