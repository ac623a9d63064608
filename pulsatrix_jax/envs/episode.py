"""The steps of one episode, as single and batched environments both take them."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from pulsatrix_jax.core import checks, trees
from pulsatrix_jax.core.counters import compensated_add, saturating_add
from pulsatrix_jax.core.nans import nan_unless
from pulsatrix_jax.core.types import PyTree, Shape

if TYPE_CHECKING:
    from pulsatrix_jax.envs.base import Environment


class StepResult(struct.PyTreeNode):
    """What one action led to. See `Transition` for the two ways in which an episode ends."""

    observation: Array
    reward: Array
    terminated: Array
    truncated: Array

    @property
    def done(self) -> Array:
        """Whether the episode ended here, in either way."""
        return self.terminated | self.truncated


class Episode(struct.PyTreeNode):
    """An episode in progress: the task's own state, and the steps and rewards so far."""

    physics: PyTree
    length: Array
    total_reward: Array
    reward_residual: Array
    """What rounding has left out of `total_reward`."""


def check_actions(
    env: "Environment", actions: Any, mask: Any, batch_shape: Shape
) -> tuple[Any, Any]:
    """Return the actions as an array, and which of them are in the space and not masked out."""
    actions, valid = env.action_space.check_actions(actions, batch_shape)
    if mask is None:
        return actions, valid
    if mask.dtype != bool:
        raise ValueError(f"valid_actions_mask: expected one bool for each action, got {mask.dtype}")
    choices = np.arange(env.action_dim, dtype=np.int32).reshape((1,) * len(batch_shape) + (-1,))

    def is_allowed(actions: Any, mask: Any) -> Any:
        return (mask & (actions.astype(np.int32)[..., None] == choices)).any(-1)

    return actions, valid & checks.require(
        "action", "one not masked out", is_allowed, actions, mask
    )


def start_episode(env: "Environment", key: Array) -> Episode:
    """Start one episode."""
    physics = trees.strongly_typed(env.initial_physics(key))
    zero = jnp.zeros((), jnp.float32)
    return Episode(physics, jnp.zeros((), jnp.int32), zero, zero)


def start_episode_at(env: "Environment", initial_state: Array) -> Episode:
    """Start one episode in a given state, with the dtypes that any other would have."""
    example = start_episode(env, jax.random.key(0))
    physics = env.physics_from(jnp.reshape(initial_state, env.observation_space.shape))
    if jax.tree.map(jnp.shape, physics) != jax.tree.map(jnp.shape, example.physics):
        raise ValueError(
            f"reset_to: {type(env).__name__} must define physics_from, "
            "since its physics is not an array of an observation's shape"
        )
    return example.replace(physics=trees.cast_like(physics, example.physics))


def observe_physics(env: "Environment", physics: PyTree) -> Array:
    """Observe one instance, in the dtype of the observation space."""
    space = env.observation_space
    name = f"{type(env).__name__}.observe"
    observation = checks.check_shape(name, env.observe(physics), space.shape)
    got, wanted = observation.dtype, np.dtype(space.dtype)
    rounds = jnp.issubdtype(got, jnp.floating) and not jnp.issubdtype(wanted, jnp.floating)
    if rounds or wanted.itemsize < min(got.itemsize, 4):
        raise ValueError(f"{name}: expected {wanted}, got {got}; cast with .astype if it fits")
    return jnp.asarray(observation, space.dtype)


def advance_episode(
    env: "Environment", key: Array, episode: Episode, action: Array, valid: Array
) -> tuple[Episode, StepResult]:
    """Step one episode with the output of `check_actions`."""
    # The dynamics never see a bad action, which could put NaN into gradients.
    action = env.action_space.project(jnp.where(valid, action, jnp.zeros_like(action)))
    name, outputs = f"{type(env).__name__}.dynamics", env.dynamics(key, episode.physics, action)
    physics, reward, terminated = checks.check_outputs(
        name, outputs, "physics", "reward", "terminated"
    )
    reward = jnp.asarray(checks.check_shape(f"the reward from {name}", reward, ()), jnp.float32)
    terminated = checks.check_flags(f"terminated from {name}", terminated, ())
    physics = _like_before(name, physics, episode.physics)
    # Without the barrier, the compiler repeats the dynamics for each use of their results.
    physics, reward, terminated = jax.lax.optimization_barrier((physics, reward, terminated))

    reward = nan_unless(valid, reward)
    episode = Episode(
        trees.where(valid, physics, episode.physics),
        saturating_add(episode.length, 1),
        *compensated_add(episode.total_reward, episode.reward_residual, reward),
    )
    observation, truncated = observe_physics(env, episode.physics), is_truncated(env, episode)
    return episode, StepResult(observation, reward, terminated | ~valid, truncated)


def is_truncated(env: "Environment", episode: Episode) -> Array:
    """Whether an episode has run out of time, or is cut short by its task."""
    own = False if env.max_steps is not None else env.is_truncated(episode.physics)
    truncated = jnp.asarray(checks.check_flags(f"{type(env).__name__}.is_truncated", own, ()))
    if env.time_limit is None:
        return truncated
    return truncated | (episode.length >= jnp.asarray(env.time_limit).astype(jnp.int32))


def _like_before(name: str, physics: PyTree, before: PyTree) -> PyTree:
    """Cast new physics to the old dtypes, unless that would round floats or change a shape."""

    def outline(x: Any) -> str:
        is_float = jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)
        return f"{'float' if is_float else 'whole'}{list(jnp.shape(x))}"

    expected, got = jax.tree.map(outline, before), jax.tree.map(outline, physics)
    if jax.tree.flatten(expected) != jax.tree.flatten(got):
        raise ValueError(
            f"{name}: expected physics like that of initial_physics, {expected}, got {got}; "
            "give both the same structure and shapes, and start floats as 0.0, not 0"
        )
    return trees.cast_like(physics, before)
