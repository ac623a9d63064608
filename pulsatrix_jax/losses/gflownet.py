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
    """The trajectory balance loss of a GFlowNet (Malkin et al. 2022).

        loss = (log_z + sum(forward_log_probs) - sum(backward_log_probs) - log_rewards)**2

    Args:
        log_z: The estimate of the log partition function: a scalar or `[*batch]`.
        forward_log_probs: `log P_F(s[t + 1] | s[t])`, `[T, *batch]`.
        backward_log_probs: `log P_B(s[t] | s[t + 1])`, `[T, *batch]`.
        log_rewards: Each episode's log-reward, `[*batch]`. It gets no gradient.
        mask: Bools `[T, *batch]`, false on the padding after an episode's end.

    Returns:
        One loss per episode, `[*batch]`.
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
    """The detailed balance loss of a GFlowNet (Bengio et al. 2023), summed over an episode.

        error[t] = log_flows[t] + forward_log_probs[t] - log_flows[t + 1] - backward_log_probs[t]
        loss     = sum(error**2)

    Args:
        log_flows: `log F(s[t])`, `[T, *batch]`. The flow after the last step is the reward.
        forward_log_probs: `log P_F(s[t + 1] | s[t])`, `[T, *batch]`.
        backward_log_probs: `log P_B(s[t] | s[t + 1])`, `[T, *batch]`.
        log_rewards: Each episode's log-reward, `[*batch]`. It gets no gradient.
        mask: Bools `[T, *batch]`, false on the padding after an episode's end.

    Returns:
        One loss per episode, `[*batch]`.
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
    """The sub-trajectory balance loss of a GFlowNet, SubTB(lambda) (Madan et al. 2023).

    With the `error` of `detailed_balance_loss`:

        loss = sum(w[i, j] * sum(error[i:j])**2) / sum(w),   w[i, j] = lambda_**(j - i),   i < j

    It takes time in proportion to `T`, not `T**2`.

    Args:
        log_flows: `log F(s[t])`, `[T, *batch]`. The flow after the last step is the reward.
        forward_log_probs: `log P_F(s[t + 1] | s[t])`, `[T, *batch]`.
        backward_log_probs: `log P_B(s[t] | s[t + 1])`, `[T, *batch]`.
        log_rewards: Each episode's log-reward, `[*batch]`. It gets no gradient.
        mask: Bools `[T, *batch]`, false on the padding after an episode's end.
        lambda_: A scalar in [0, 1]: how a sub-trajectory's weight decays with its length.

    Returns:
        One loss per episode, `[*batch]`.
    """
    lambda_ = checks.check_shape("lambda_", lambda_, ())
    checks.check_fraction(lambda_=lambda_)
    errors, real = _step_errors(log_flows, forward_log_probs, backward_log_probs, log_rewards, mask)
    decay, continues = jnp.asarray(lambda_, errors.dtype), real & following(real)

    # Let S be a sub-trajectory's total error. Over those that start at step t, the weighted sums
    # of 1, S and S**2 follow from the same sums at t + 1: three backward recurrences.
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
