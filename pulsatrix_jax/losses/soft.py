"""The three losses of soft actor-critic (Haarnoja et al. 2018). Each gives one per sample.

Q-values have a first axis of critics.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from pulsatrix_jax.core import checks
from pulsatrix_jax.core.trees import widen
from pulsatrix_jax.losses.inputs import aligned, bootstrapped


def soft_q_loss(
    *,
    q_values: ArrayLike,
    rewards: ArrayLike,
    discounts: ArrayLike,
    next_q_values: ArrayLike,
    next_log_probs: ArrayLike,
    temperature: ArrayLike,
) -> Array:
    """SAC's critic loss, summed over the critics (Haarnoja et al. 2018).

        target = rewards + discounts * (min(next_q_values) - temperature * next_log_probs)
        loss   = sum((q_values - target)**2 / 2)

    The next action is a fresh sample of the policy. The target carries no gradient.

    Args:
        q_values: Of the actions taken, `[num_critics, *batch]`.
        rewards: `[*batch]`.
        discounts: The discount factor, or 0 after a termination, `[*batch]`.
        next_q_values: The target critics' values of the next action, `[num_critics, *batch]`.
        next_log_probs: The policy's log-probability of the next action, `[*batch]`.
        temperature: The entropy coefficient, alpha: a scalar of 0 or more.

    Returns:
        One loss per sample, `[*batch]`.
    """
    reward, discount, log_prob = aligned(
        None, rewards=rewards, discounts=discounts, next_log_probs=next_log_probs
    )
    next_q = _per_critic("next_q_values", next_q_values, reward)
    target = bootstrapped(reward, discount, next_q.min(0) - _entropy_term(temperature, log_prob))
    return ((_per_critic("q_values", q_values, reward) - target[None]) ** 2 / 2).sum(0)


def soft_policy_loss(*, q_values: ArrayLike, log_probs: ArrayLike, temperature: ArrayLike) -> Array:
    """SAC's actor loss (Haarnoja et al. 2018).

        loss = temperature * log_probs - min(q_values)

    Args:
        q_values: Of a reparameterised sample of the policy, `[num_critics, *batch]`.
        log_probs: That sample's log-probability, `[*batch]`.
        temperature: The entropy coefficient, alpha: a scalar of 0 or more. It gets no gradient.

    Returns:
        One loss per sample, `[*batch]`.
    """
    (log_prob,) = aligned(None, log_probs=log_probs)
    return _entropy_term(temperature, log_prob) - _per_critic("q_values", q_values, log_prob).min(0)


def temperature_loss(
    *, log_temperature: ArrayLike, log_probs: ArrayLike, target_entropy: ArrayLike
) -> Array:
    """SAC's temperature loss, which steers the entropy to a target (Haarnoja et al. 2018).

        loss = -log_temperature * (log_probs + target_entropy)

    Args:
        log_temperature: The log of alpha, a scalar: the only input that gets a gradient.
        log_probs: The log-probability of a sample of the policy, `[*batch]`.
        target_entropy: In nats: a scalar or `[*batch]`.

    Returns:
        One loss per sample, `[*batch]`.
    """
    (log_prob,) = aligned(None, log_probs=log_probs)
    log_temperature = checks.check_shape("log_temperature", log_temperature, ())
    target = checks.check_shape("target_entropy", target_entropy, (), log_prob.shape)
    return -widen(log_temperature) * lax.stop_gradient(
        log_prob + jnp.asarray(target, log_prob.dtype)
    )


def _per_critic(name: str, q_values: ArrayLike, like: Array) -> Array:
    q = widen(checks.as_array(name, q_values))
    if q.shape[1:] != like.shape or not q.ndim:
        raise ValueError(
            f"{name}: expected a first axis of critics, then {like.shape}, got {q.shape}"
        )
    return q


def _entropy_term(temperature: ArrayLike, log_prob: Array) -> Array:
    checks.check_non_negative(temperature=temperature)
    temperature = jnp.asarray(checks.check_shape("temperature", temperature, ()), log_prob.dtype)
    return lax.stop_gradient(temperature) * log_prob
