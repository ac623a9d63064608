"""Acting on a distribution, for agents."""

from collections.abc import Callable

import jax
from jax import Array

from pulsatrix_jax.core import checks
from pulsatrix_jax.core.keys import fast_split
from pulsatrix_jax.core.transition import Transition
from pulsatrix_jax.envs.base import Environment
from pulsatrix_jax.envs.rollout import rollout
from pulsatrix_jax.envs.vector import VectorEnv, VectorState
from pulsatrix_jax.losses.distributions import Distribution


def sample_rollout(
    key: Array,
    envs: VectorEnv,
    state: VectorState,
    policy: Callable[[Array], Distribution],
    num_steps: int,
    hold_noise: bool = False,
    *,
    log_probs: bool = False,
) -> tuple[VectorState, Transition]:
    """`rollout` on samples of `policy(observations)`, with their noise drawn outside the loop.

    With `hold_noise`, each environment uses one draw throughout, and so explores in one direction.
    With `log_probs`, the steps' `extras` are the log-probabilities of their actions.
    """

    def act(noise: Array, observations: Array) -> tuple[Array, Array | None]:
        distribution = policy(observations)
        actions = distribution.sample_from(noise)
        return actions, distribution.log_prob(actions) if log_probs else None

    draw = policy(state.observation).noise
    if hold_noise:
        key, noise_key = fast_split(key)
        held = draw(noise_key)
        state, steps, extras = rollout(key, envs, state, lambda _, x: act(held, x), num_steps)
    else:
        state, steps, extras = rollout(key, envs, state, act, num_steps, noise=draw)
    return state, steps.replace(extras=extras)


def action_masks(env: Environment, observations: Array) -> Array | None:
    """The allowed actions at each row of `observations`, or None if all always are."""
    if not env.has_mask:
        return None
    return jax.vmap(env.valid_actions_mask)(checks.as_array("observations", observations))
