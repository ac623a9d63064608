"""Value losses. Each gives one loss per sample, to minimise; targets carry no gradient."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from pulsatrix_jax.core import checks
from pulsatrix_jax.core.nans import nan_unless
from pulsatrix_jax.core.trees import widen
from pulsatrix_jax.losses.distributions import Categorical, select
from pulsatrix_jax.losses.inputs import aligned, bootstrapped


def value_loss(
    *,
    values: ArrayLike,
    targets: ArrayLike,
    huber_delta: ArrayLike = jnp.inf,
    mask: ArrayLike | None = None,
) -> Array:
    """`error**2 / 2` for `error = values - targets`, going on linearly past `huber_delta`."""
    huber_delta = checks.check_shape("huber_delta", huber_delta, ())
    checks.check_threshold(huber_delta=huber_delta)
    estimate, target = aligned(mask, values=values, targets=targets)
    error = estimate - lax.stop_gradient(target)
    delta = jnp.asarray(huber_delta, error.dtype)
    slope = error.clip(-delta, delta)
    return slope * (error - slope / 2)


def q_learning_loss(
    *,
    q_values: Array,
    actions: ArrayLike,
    rewards: ArrayLike,
    discounts: ArrayLike,
    next_q_values: Array,
    next_action_mask: Array | None = None,
    huber_delta: ArrayLike = jnp.inf,
) -> tuple[Array, Array]:
    """Q-learning (Watkins 1989). Gives `(losses, errors)`, where the loss is `value_loss`'s.

        error = rewards + discounts * max(next_q_values) - q_values[actions]

    `discounts` is 0 after a termination, as in an `NStep` batch. The maximum is over the actions
    that `next_action_mask` allows.
    """
    return double_q_loss(
        q_values=q_values,
        actions=actions,
        rewards=rewards,
        discounts=discounts,
        next_q_values=next_q_values,
        next_online_q_values=next_q_values,
        next_action_mask=next_action_mask,
        huber_delta=huber_delta,
    )


def double_q_loss(
    *,
    q_values: Array,
    actions: ArrayLike,
    rewards: ArrayLike,
    discounts: ArrayLike,
    next_q_values: Array,
    next_online_q_values: Array,
    next_action_mask: Array | None = None,
    huber_delta: ArrayLike = jnp.inf,
) -> tuple[Array, Array]:
    """Double Q-learning (van Hasselt et al. 2016): `q_learning_loss` with another next value.

    error = rewards + discounts * next_q_values[argmax(next_online_q_values)] - q_values[actions]
    """
    q_values = widen(checks.as_array("q_values", q_values))
    next_q_values = widen(checks.check_shape("next_q_values", next_q_values, q_values.shape))
    online = checks.check_shape("next_online_q_values", next_online_q_values, q_values.shape)
    best = Categorical(online, next_action_mask).mode()
    next_best = jnp.take_along_axis(next_q_values, best[..., None], -1, mode="clip")[..., 0]
    chosen, reward, discount, next_value = aligned(
        None,
        q_values=select(q_values, actions),
        rewards=rewards,
        discounts=discounts,
        next_q_values=nan_unless(best >= 0, next_best),
    )
    target = bootstrapped(reward, discount, next_value)
    return value_loss(values=chosen, targets=target, huber_delta=huber_delta), target - chosen
