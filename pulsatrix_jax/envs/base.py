"""The base class of environments: resets and steps, given the hooks of a task."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from pulsatrix_jax.core import checks, trees
from pulsatrix_jax.core.spaces import Space
from pulsatrix_jax.core.types import PyTree, Shape
from pulsatrix_jax.envs.episode import (
    Episode,
    StepResult,
    advance_episode,
    check_actions,
    observe_physics,
    start_episode,
    start_episode_at,
)
from pulsatrix_jax.envs.task import Task


class EnvState(struct.PyTreeNode):
    """The state of one environment."""

    episode: Episode
    terminated: Array


class Environment(Task):
    """One instance of a task. Its fields are pytree leaves, so they can be vmapped.

    A subclass gives the two spaces, `initial_physics`, `dynamics` and `observe`. The step count,
    the time limit, action checks and batching come from here.

    Args:
        max_steps: The step count at which an episode is truncated, or None for no limit.
    """

    def reset(self, key: Array) -> tuple[EnvState, PyTree]:
        """Start an episode.

        Args:
            key: A random key.

        Returns:
            `(state, observation)`.
        """
        check_fields(self)
        return _reset(self, key)

    def reset_to(self, initial_state: PyTree) -> tuple[EnvState, PyTree]:
        """Start an episode in a given state.

        Args:
            initial_state: Shaped as one observation, with or without a leading axis of 1.

        Returns:
            `(state, observation)`.
        """
        check_fields(self)
        initial_state = self.observation_space.map(
            lambda name, part, x: checks.check_shape(name, x, part.shape, (1, *part.shape)),
            initial_state,
            "initial_state",
        )
        self.check_initial_states(initial_state)
        return _reset_to(self, initial_state)

    def step(self, key: Array, state: EnvState, action: PyTree) -> tuple[EnvState, StepResult]:
        """Take one action. After a termination the state stays as it is, and rewards are 0.

        Args:
            key: A random key.
            state: From `reset` or the last step.
            action: An element of `action_space`; a continuous one is clipped. An invalid one raises
                `ValueError`. If it is traced, the episode terminates where it is, with reward NaN.

        Returns:
            `(state, result)`.
        """
        _check_state(state)
        mask = None
        if self.has_mask:
            with checks.evaluate_if_concrete(self, state):
                mask = _current_mask(self, state.episode)
        return _step(self, key, state, *check_actions(self, action, mask, ()))

    def render(self, state: EnvState) -> Array:
        """Make a picture of a state. It can be jitted and vmapped.

        Args:
            state: From `reset` or `step`.

        Returns:
            A uint8 image `[height, width, 3]`.
        """
        _check_state(state)
        return render_physics(self, state.episode.physics)


def check_fields(env: Environment, batch_shape: Shape = ()) -> None:
    """Check the fields of one environment, or of a batch of them, and of any that it wraps."""
    if not isinstance(env, Environment):
        raise ValueError(
            f"env: expected an Environment such as CartPole(), got {env!r:.80}; "
            "for one of Gymnasium's, use pulsatrix_jax.interop.Gymnasium.make or .wrap"
        )
    if isinstance(inner := getattr(env, "env", None), Environment):
        check_fields(inner, batch_shape)
    advice = "to vary physics, build the environment under jax.vmap and use VectorEnv(batched=True)"
    checks.check_number_fields(env, batch_shape, advice)
    if env.max_steps is not None:
        checks.check_count(max_steps=env.max_steps)
    env.check_parameters()
    for name in ("observation_space", "action_space"):
        if not isinstance(space := getattr(env, name), Space):
            raise ValueError(
                f"{type(env).__name__}: {name} is {space!r:.80}; make it a property that gives a "
                "pj.Box, Discrete, MultiDiscrete, Dict or Tuple"
            )
        for part in space.parts:
            if not part.choices and checks.is_concrete(part):
                checks.require(f"{name}.low", "at most high", np.less_equal, part.low, part.high)


@jax.jit
def render_physics(env: Environment, physics: PyTree) -> Array:
    """Draw one instance, and check that the result is an image."""
    name = f"{type(env).__name__}.draw"
    image = checks.as_array(name, env.draw(physics))
    if image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
        raise ValueError(
            f"{name}: expected uint8 of shape (height, width, 3), "
            f"got {image.dtype} of shape {image.shape}"
        )
    return jnp.asarray(image)


def _check_state(state: EnvState) -> None:
    if not isinstance(state, EnvState) or state.terminated.shape:
        raise ValueError(
            "state: expected the state of one environment, as reset returns it; "
            "use VectorEnv or jax.vmap for several"
        )


@jax.jit
def _reset(env: Environment, key: Array) -> tuple[EnvState, Array]:
    episode = start_episode(env, key)
    return EnvState(episode, jnp.asarray(False)), observe_physics(env, episode.physics)


@jax.jit
def _reset_to(env: Environment, initial_state: Array) -> tuple[EnvState, Array]:
    episode = start_episode_at(env, initial_state)
    return EnvState(episode, jnp.asarray(False)), observe_physics(env, episode.physics)


@jax.jit
def _current_mask(env: Environment, episode: Episode) -> Array | None:
    return env.valid_actions_mask(observe_physics(env, episode.physics))


@jax.jit
def _step(
    env: Environment, key: Array, state: EnvState, action: Array, valid: Array
) -> tuple[EnvState, StepResult]:
    episode, result = advance_episode(env, key, state.episode, action, valid)
    observation = observe_physics(env, state.episode.physics)
    stays = StepResult(observation, jnp.float32(0), jnp.asarray(True), jnp.asarray(False))
    return trees.where(
        state.terminated, (state, stays), (EnvState(episode, result.terminated), result)
    )
