"""The base class of environments: everything except the task itself."""

import abc
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from pulsatrix_jax.core import checks, trees
from pulsatrix_jax.core.nodes import Polymorphic
from pulsatrix_jax.core.spaces import Box, Discrete, Space
from pulsatrix_jax.core.transition import Transition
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


class EnvState(struct.PyTreeNode):
    """The state of one environment."""

    episode: Episode
    terminated: Array


class Environment(Polymorphic, abc.ABC):
    """One instance of a task. Its fields are pytree leaves, so they can be vmapped.

    A subclass gives the two spaces, `initial_physics`, `dynamics` and `observe`. The step count,
    the time limit `max_steps` (None for no limit), action checks and batching come from here.
    """

    max_steps: int | None = struct.field(default=None, kw_only=True)

    @property
    @abc.abstractmethod
    def observation_space(self) -> Space:
        """The space of one observation."""

    @property
    @abc.abstractmethod
    def action_space(self) -> Space:
        """The space of one action."""

    @abc.abstractmethod
    def initial_physics(self, key: Array) -> PyTree:
        """Draw the state in which an episode starts."""

    @abc.abstractmethod
    def dynamics(self, key: Array, physics: PyTree, action: Array) -> tuple[PyTree, Any, Any]:
        """Return `(physics, reward, terminated)` after an action, which is always valid."""

    @abc.abstractmethod
    def observe(self, physics: PyTree) -> Array:
        """Return what the agent sees."""

    def draw(self, physics: PyTree) -> Array:
        """Return a picture as uint8 `[height, width, 3]`. Define it in `jnp` to have `render`."""
        raise ValueError(
            f"{type(self).__name__} cannot be drawn; give it a method draw(physics) "
            "that returns a uint8 image of shape (height, width, 3)"
        )

    def valid_actions_mask(self, observation: Array) -> Array | None:
        """Return which discrete actions are allowed at one observation, or None if all are."""
        return None

    def is_truncated(self, physics: PyTree) -> Any:
        """Whether the task cuts its episode short here. A `max_steps` replaces this rule."""
        return False

    def physics_from(self, initial_state: Array) -> PyTree:
        """Turn one `initial_state` of `reset_to` into physics. By default they are the same."""
        return initial_state

    def check_parameters(self) -> None:
        """Raise `ValueError` if a concrete field is out of range. Every reset calls this."""

    def check_initial_states(self, initial_states: Any) -> None:
        """Raise `ValueError` if concrete input of `reset_to`, batched or not, is no state."""
        checks.check_finite(initial_state=initial_states)

    @property
    def observation_dim(self) -> int:
        """The count of numbers in an observation."""
        return math.prod(self.observation_space.shape)

    @property
    def action_dim(self) -> int:
        """The number of choices if actions are discrete, else the count of numbers in one."""
        space = self.action_space
        return space.n if isinstance(space, Discrete) else math.prod(space.shape)

    @property
    def is_discrete(self) -> bool:
        """Whether an action is one index."""
        return isinstance(self.action_space, Discrete)

    @property
    def has_mask(self) -> bool:
        """Whether the environment ever forbids an action."""
        return type(self).valid_actions_mask is not Environment.valid_actions_mask

    @property
    def can_render(self) -> bool:
        """Whether the environment has a `draw`."""
        return type(self).draw is not Environment.draw

    @property
    def has_costly_start(self) -> bool:
        """If true, a batch draws starts only on steps where an episode ends, and not ahead."""
        return False

    @property
    def time_limit(self) -> Any:
        """The step count at which an episode is truncated, or None."""
        return self.max_steps

    def example_transition(self) -> Transition:
        """Zeros with the shapes and dtypes of one transition, for a buffer's `like`."""
        observation, action = (
            np.zeros(space.shape, space.dtype)
            for space in (self.observation_space, self.action_space)
        )
        return Transition(observation, action, np.float32(0), observation, False)

    def reset(self, key: Array) -> tuple[EnvState, Array]:
        """Start an episode. Gives `(state, observation)`."""
        check_environment(self)
        return _reset(self, key)

    def reset_to(self, initial_state: Any) -> tuple[EnvState, Array]:
        """Start an episode in a given state, of an observation's shape or with a leading 1."""
        check_environment(self)
        shape = self.observation_space.shape
        initial_state = checks.check_shape("initial_state", initial_state, shape, (1, *shape))
        self.check_initial_states(initial_state)
        return _reset_to(self, initial_state)

    def step(self, key: Array, state: EnvState, action: Any) -> tuple[EnvState, StepResult]:
        """Take one action. After a termination the state stays as it is, and rewards are 0.

        An invalid action raises `ValueError`. If it is traced, the episode terminates where it is,
        with reward NaN.
        """
        _check_state(state)
        mask = None
        if self.has_mask:
            with checks.evaluate_if_concrete(self, state):
                mask = _current_mask(self, state.episode)
        return _step(self, key, state, *check_actions(self, action, mask, ()))

    def render(self, state: EnvState) -> Array:
        """Draw a state as uint8 `[height, width, 3]`. It can be jitted and vmapped."""
        _check_state(state)
        return draw_physics(self, state.episode.physics)


def check_environment(env: Environment, batch_shape: Shape = ()) -> None:
    """Check the fields of one environment, or of a batch of them, and of any that it wraps."""
    if not isinstance(env, Environment):
        raise ValueError(f"env: expected an Environment such as CartPole(), got {env!r}")
    if isinstance(inner := getattr(env, "env", None), Environment):
        check_environment(inner, batch_shape)
    advice = "to vary physics, build the environment under jax.vmap and use VectorEnv(batched=True)"
    checks.check_number_fields(env, batch_shape, advice)
    if env.max_steps is not None:
        checks.check_count(max_steps=env.max_steps)
    env.check_parameters()
    for name in ("observation_space", "action_space"):
        if isinstance(space := getattr(env, name), Box) and checks.is_concrete(space):
            checks.require(f"{name}.low", "at most high", np.less_equal, space.low, space.high)


@jax.jit
def draw_physics(env: Environment, physics: PyTree) -> Array:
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
