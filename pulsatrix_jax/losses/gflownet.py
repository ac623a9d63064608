"""GFlowNet objectives. Each gives one loss per episode, to minimise.

Per-step inputs are `[T, ...]`, padded as `sample_episodes` pads them, with `mask` marking the real
steps. Step `t` goes from `s[t]` to `s[t + 1]`: `forward_log_probs[t]` is log P_F(s[t + 1] | s[t]),
`backward_log_probs[t]` is log P_B(s[t] | s[t + 1]), and `log_flows[t]` is log F(s[t]). The flow
after an episode's last step is its reward. `log_rewards` has one per episode, and no gradient.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from pulsatrix_jax.core import checks
from pulsatrix_jax.core.trees import following, widen
from pulsatrix_jax.losses.inputs import aligned
from pulsatrix_jax.returns.recurrence import solve


def trajectory_balance_loss(
    *,
    log_z: ArrayLike,
    forward_log_probs: ArrayLike,
    backward_log_probs: ArrayLike,
    log_rewards: ArrayLike,
    mask: ArrayLike,
) -> Array:
    """Trajectory balance (Malkin et al. 2022).

    loss = (log_z + sum(forward_log_probs) - sum(backward_log_probs) - log_rewards)**2
    """
    forward, backward = aligned(
        mask, forward_log_probs=forward_log_probs, backward_log_probs=backward_log_probs
    )
    log_z = widen(checks.check_shape("log_z", log_z, (), forward.shape[1:]))
    return (log_z + (forward - backward).sum(0) - _per_episode(log_rewards, forward)) ** 2


def detailed_balance_loss(
    *,
    log_flows: ArrayLike,
    forward_log_probs: ArrayLike,
    backward_log_probs: ArrayLike,
    log_rewards: ArrayLike,
    mask: ArrayLike,
) -> Array:
    """Detailed balance (Bengio et al. 2023), summed over an episode's steps.

    error[t] = log_flows[t] + forward_log_probs[t] - log_flows[t + 1] - backward_log_probs[t]
    loss     = sum(error**2)
    """
    errors, _ = _step_errors(log_flows, forward_log_probs, backward_log_probs, log_rewards, mask)
    return (errors**2).sum(0)


def subtrajectory_balance_loss(
    *,
    log_flows: ArrayLike,
    forward_log_probs: ArrayLike,
    backward_log_probs: ArrayLike,
    log_rewards: ArrayLike,
    mask: ArrayLike,
    lambda_: ArrayLike = 0.9,
) -> Array:
    """Sub-trajectory balance (Madan et al. 2023), with `error` as in detailed balance.

        loss = sum(w[i, j] * sum(error[i:j])**2) / sum(w),   w[i, j] = lambda_**(j - i),   i < j

    It takes time in proportion to `T`, not `T**2`.
    """
    lambda_ = checks.check_shape("lambda_", lambda_, ())
    checks.check_fraction(lambda_=lambda_)
    errors, real = _step_errors(log_flows, forward_log_probs, backward_log_probs, log_rewards, mask)
    decay, continues = jnp.asarray(lambda_, errors.dtype), real & following(real)

    # The weighted sums of 1, S and S**2 over the sub-trajectories from each step, where S is their
    # total error, each follow from the next step's.
    weights = solve(real.astype(errors.dtype), decay, continues)
    firsts = solve(errors * weights, decay, continues)
    squares = solve(errors * (errors * weights + 2 * decay * following(firsts)), decay, continues)
    return squares.sum(0) / jnp.maximum(weights.sum(0), 1)


def _step_errors(
    log_flows: ArrayLike,
    forward_log_probs: ArrayLike,
    backward_log_probs: ArrayLike,
    log_rewards: ArrayLike,
    mask: ArrayLike,
) -> tuple[Array, Array]:
    flows, forward, backward = aligned(
        mask,
        log_flows=log_flows,
        forward_log_probs=forward_log_probs,
        backward_log_probs=backward_log_probs,
    )
    real = jnp.asarray(checks.check_flags("mask", mask, flows.shape))
    next_flows = jnp.where(
        following(real), following(flows), _per_episode(log_rewards, flows)[None]
    )
    return jnp.where(real, flows + forward - next_flows - backward, 0), real


def _per_episode(log_rewards: ArrayLike, per_step: Array) -> Array:
    log_rewards = checks.check_shape("log_rewards", log_rewards, per_step.shape[1:])
    return lax.stop_gradient(widen(log_rewards))
