"""A car too weak to climb straight out of a valley (Moore 1990), with two kinds of action."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pulsatrix_jax.core import checks
from pulsatrix_jax.core.spaces import Box, Discrete
from pulsatrix_jax.core.tuning.random import few_uniforms
from pulsatrix_jax.core.tuning.trigonometry import cos
from pulsatrix_jax.envs.base import Environment
from pulsatrix_jax.envs.tasks import scenes

LEFT_WALL, RIGHT_WALL = -1.2, 0.6


class MountainCarPhysics(NamedTuple):
    """The state of a mountain car. The fields are in the order of an observation."""

    position: Array
    velocity: Array


class _MountainCarBase(Environment):
    max_steps: int | None = 200
    gravity: float = 0.0025
    force: float = 0.001
    max_speed: float = 0.07
    goal_position: float = 0.5

    @property
    def observation_space(self) -> Box:
        return Box.of((LEFT_WALL, RIGHT_WALL), (-self.max_speed, self.max_speed))

    def check_parameters(self) -> None:
        checks.check_finite(
            gravity=self.gravity, force=self.force, goal_position=self.goal_position
        )
        checks.check_limit(max_speed=self.max_speed)

    def initial_physics(self, key: Array) -> MountainCarPhysics:
        (position,) = few_uniforms(key, 1, -0.6, -0.4)
        return MountainCarPhysics(position, jnp.zeros_like(position))

    def physics_from(self, initial_state: Array) -> MountainCarPhysics:
        return MountainCarPhysics(*initial_state)

    def observe(self, physics: MountainCarPhysics) -> Array:
        return jnp.stack(physics)

    def draw(self, physics: MountainCarPhysics) -> Array:
        return scenes.mountain_car(physics.position, self.goal_position)

    def _drive(self, physics: MountainCarPhysics, push: Array) -> tuple[MountainCarPhysics, Array]:
        """Apply `force * push`, for `push` in [-1, 1], and say whether the car is at the goal."""
        position, velocity = physics
        velocity += self.force * push.astype(velocity.dtype) - self.gravity * cos(3 * position)
        velocity = velocity.clip(-self.max_speed, self.max_speed)
        position += velocity
        velocity = jnp.where((position <= LEFT_WALL) & (velocity < 0), 0, velocity)
        position = position.clip(LEFT_WALL, RIGHT_WALL)
        arrived = (position >= self.goal_position) & (velocity >= 0)
        return MountainCarPhysics(position, velocity), arrived


class MountainCar(_MountainCarBase):
    """Gymnasium's MountainCar-v0: rock a weak car out of a valley.

    Actions 0, 1 and 2 push left, not at all and right. The reward is -1 a step. An observation is
    `[2]`: position and velocity.

    Args:
        max_steps: The step count at which an episode is truncated, or None.
        gravity: The velocity that the steepest slope adds in a step.
        force: The velocity that a push adds in a step.
        max_speed: The limit of the velocity.
        goal_position: Where an episode terminates, on a track from -1.2 to 0.6.
    """

    @property
    def action_space(self) -> Discrete:
        return Discrete(3)

    def dynamics(
        self, key: Array, physics: MountainCarPhysics, action: Array
    ) -> tuple[MountainCarPhysics, float, Array]:
        physics, arrived = self._drive(physics, action - 1)
        return physics, -1.0, arrived


class ContinuousMountainCar(_MountainCarBase):
    """Gymnasium's MountainCarContinuous-v0: `MountainCar` with an action `[1]` in [-1, 1].

    The goal pays 100, and a step costs `0.1 * action**2`. The fields are those of `MountainCar`,
    with other defaults.
    """

    max_steps: int | None = 999
    force: float = 0.0015
    goal_position: float = 0.45

    @property
    def action_space(self) -> Box:
        return Box(-1.0, 1.0, (1,))

    def dynamics(
        self, key: Array, physics: MountainCarPhysics, action: Array
    ) -> tuple[MountainCarPhysics, Array, Array]:
        physics, arrived = self._drive(physics, action[0])
        return physics, jnp.where(arrived, 100, 0) - 0.1 * action[0] ** 2, arrived
