"""Policy losses. Each gives one loss per sample, to minimise; advantages carry no gradient."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from pulsatrix_jax.core import checks
from pulsatrix_jax.losses.inputs import aligned
from pulsatrix_jax.returns.steps import importance_ratio


def policy_gradient_loss(
    *, log_probs: ArrayLike, advantages: ArrayLike, mask: ArrayLike | None = None
) -> Array:
    """The score-function loss `-log_probs * advantages` (Williams 1992)."""
    log_prob, gain = aligned(mask, log_probs=log_probs, advantages=advantages)
    return -log_prob * lax.stop_gradient(gain)


def clipped_surrogate_loss(
    *,
    log_probs: ArrayLike,
    old_log_probs: ArrayLike,
    advantages: ArrayLike,
    clip: ArrayLike = 0.2,
    mask: ArrayLike | None = None,
) -> Array:
    """PPO's objective (Schulman et al. 2017), negated.

    ratio = exp(log_probs - old_log_probs)
    loss  = -min(ratio * advantages, clip(ratio, 1 - clip, 1 + clip) * advantages)
    """
    clip = checks.check_shape("clip", clip, ())
    checks.check_limit(clip=clip)
    new, old, gain = aligned(
        mask, log_probs=log_probs, old_log_probs=old_log_probs, advantages=advantages
    )
    old, gain = lax.stop_gradient((old, gain))
    ratio, clip = importance_ratio(old, new), jnp.asarray(clip, new.dtype)
    return -jnp.minimum(ratio * gain, ratio.clip(1 - clip, 1 + clip) * gain)
