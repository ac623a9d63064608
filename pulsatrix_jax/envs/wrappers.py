"""Environments made from other environments."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array

from pulsatrix_jax.core import checks, trees
from pulsatrix_jax.core.spaces import Box, Space
from pulsatrix_jax.core.types import PyTree
from pulsatrix_jax.envs.base import Environment
from pulsatrix_jax.envs.episode import observe_physics


class Wrapper(Environment):
    """Behaves as `env` does; a subclass overrides what differs. `max_steps` replaces its limit."""

    env: Environment

    @property
    def observation_space(self) -> Space:
        return self.env.observation_space

    @property
    def action_space(self) -> Space:
        return self.env.action_space

    @property
    def has_costly_start(self) -> bool:
        return self.env.has_costly_start

    @property
    def has_mask(self) -> bool:
        overridden = type(self).valid_actions_mask is not Wrapper.valid_actions_mask
        return overridden or self.env.has_mask

    @property
    def can_render(self) -> bool:
        return type(self).draw is not Wrapper.draw or self.env.can_render

    @property
    def time_limit(self) -> Any:
        return self.env.time_limit if self.max_steps is None else self.max_steps

    def check_parameters(self) -> None:
        if not isinstance(self.env, Environment):
            raise ValueError(f"env: expected an Environment to wrap, got {self.env!r}")
        kind = type(self)
        inherits_mask = kind.valid_actions_mask is Wrapper.valid_actions_mask
        if self.env.has_mask and inherits_mask and kind.observe is not Wrapper.observe:
            raise ValueError(
                f"{kind.__name__}: it changes observations, from which the mask of "
                f"{type(self.env).__name__} is read; override valid_actions_mask too"
            )

    def check_initial_states(self, initial_states: Any) -> None:
        self.env.check_initial_states(initial_states)

    def initial_physics(self, key: Array) -> PyTree:
        return trees.strongly_typed(self.env.initial_physics(key))

    def physics_from(self, initial_state: Array) -> PyTree:
        return self.env.physics_from(initial_state)

    def dynamics(self, key: Array, physics: PyTree, action: Array) -> tuple[PyTree, Any, Any]:
        return self.env.dynamics(key, physics, action)

    def is_truncated(self, physics: PyTree) -> Any:
        return self.env.max_steps is None and self.env.is_truncated(physics)

    def observe(self, physics: PyTree) -> Array:
        return self.env.observe(physics)

    def draw(self, physics: PyTree) -> Array:
        return self.env.draw(physics)

    def valid_actions_mask(self, observation: Array) -> Array | None:
        return self.env.valid_actions_mask(observation)


class RescaleAction(Wrapper):
    """Takes actions in [-1, 1], and stretches them over the bounded action space of `env`."""

    @property
    def action_space(self) -> Box:
        return Box(-1.0, 1.0, self._inner_space.shape)

    def check_parameters(self) -> None:
        super().check_parameters()
        space = self._inner_space
        checks.check_finite(**{"action_space.low": space.low, "action_space.high": space.high})

    def rescale(self, actions: Array) -> Array:
        """Turn actions, with any leading axes, into those of `env`."""
        space, actions = self._inner_space, trees.widen(actions)
        low, high = (
            jnp.broadcast_to(jnp.asarray(b, actions.dtype), actions.shape)
            for b in (space.low, space.high)
        )
        return (high / 2 + low / 2 + actions * (high / 2 - low / 2)).clip(low, high)

    def dynamics(self, key: Array, physics: PyTree, action: Array) -> tuple[PyTree, Any, Any]:
        return self.env.dynamics(key, physics, self.rescale(action))

    @property
    def _inner_space(self) -> Box:
        space = self.env.action_space
        if not isinstance(space, Box):
            raise ValueError(f"env: expected continuous actions, got {space}")
        return space


class Stacked(NamedTuple):
    """The inner environment's physics, and its latest observations, oldest first."""

    inner: PyTree
    frames: Array


class FrameStack(Wrapper):
    """Observes the last `num_frames` observations of `env`, oldest first, on a new leading axis.

    Before an episode's start they repeat its first frame, or are 0 with `padding="zero"`: the
    same stacks as a `TrajectoryBuffer` with `frame_stack=num_frames` rebuilds.
    """

    num_frames: int = struct.field(pytree_node=False, default=4)
    padding: str = struct.field(pytree_node=False, default="reset")

    def __post_init__(self) -> None:
        checks.normalize_sizes(self, "num_frames")
        object.__setattr__(
            self, "padding", checks.match_name("padding", self.padding, ("reset", "zero"))
        )

    @property
    def observation_space(self) -> Box:
        space = self.env.observation_space
        low, high = (space.low, space.high) if isinstance(space, Box) else (0, space.n - 1)
        if self.padding == "zero":
            with checks.evaluate_if_concrete(low, high):
                low, high = jnp.minimum(low, 0), jnp.maximum(high, 0)
        return Box(low, high, (self.num_frames, *space.shape), space.dtype)

    @property
    def has_costly_start(self) -> bool:
        return self.env.has_costly_start

    @property
    def has_mask(self) -> bool:
        return self.env.has_mask

    @property
    def can_render(self) -> bool:
        return type(self).draw is not FrameStack.draw or self.env.can_render

    def initial_physics(self, key: Array) -> Stacked:
        inner = trees.strongly_typed(self.env.initial_physics(key))
        frame = observe_physics(self.env, inner)
        padding = frame if self.padding == "reset" else jnp.zeros_like(frame)
        return Stacked(inner, jnp.stack([padding] * (self.num_frames - 1) + [frame]))

    def physics_from(self, initial_state: Array) -> Stacked:
        return Stacked(self.env.physics_from(initial_state[-1]), initial_state)

    def dynamics(self, key: Array, physics: Stacked, action: Array) -> tuple[Stacked, Any, Any]:
        inner, reward, terminated = self.env.dynamics(key, physics.inner, action)
        frames = jnp.concatenate(
            [physics.frames[1:], observe_physics(self.env, trees.strongly_typed(inner))[None]]
        )
        return Stacked(inner, frames), reward, terminated

    def is_truncated(self, physics: Stacked) -> Any:
        return super().is_truncated(physics.inner)

    def observe(self, physics: Stacked) -> Array:
        return physics.frames

    def draw(self, physics: Stacked) -> Array:
        return self.env.draw(physics.inner)

    def valid_actions_mask(self, observation: Array) -> Array | None:
        return self.env.valid_actions_mask(observation[-1])
