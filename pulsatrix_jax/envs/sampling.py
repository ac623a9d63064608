"""Sample complete episodes, padded to one length."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from pulsatrix_jax.core import trees
from pulsatrix_jax.core.transition import Transition
from pulsatrix_jax.core.tuning.random import fast_split
from pulsatrix_jax.core.types import PyTree
from pulsatrix_jax.envs.rollout import Policy, rollout
from pulsatrix_jax.envs.vector import VectorEnv


def sample_episodes(
    key: Array,
    envs: VectorEnv,
    policy: Policy,
    max_steps: int,
    *,
    noise: Callable[[Array], PyTree] | None = None,
) -> tuple[Transition, Array, PyTree]:
    """Run one fresh episode in each environment.

    Args:
        key: A random key.
        envs: The environments.
        policy: As for `rollout`.
        max_steps: The padded length. An episode that outlasts it is marked as truncated there.
        noise: As for `rollout`.

    Returns:
        `(transitions, mask, extras)`. Leaves are `[max_steps, num_envs, ...]`, and 0 where `mask`
        is false.
    """
    reset_key, rollout_key = fast_split(key)
    state, _ = envs.reset(reset_key)
    _, steps, extras = rollout(rollout_key, envs, state, policy, max_steps, noise=noise)
    steps = steps.replace(
        truncated=steps.truncated.at[-1].set(steps.truncated[-1] | ~steps.done[-1])
    )
    last = steps.done.argmax(0)
    mask = jnp.arange(len(steps.reward))[:, None] <= last[None]
    steps, extras = trees.where(
        mask, (steps, extras), jax.tree.map(jnp.zeros_like, (steps, extras))
    )
    return steps, mask, extras
