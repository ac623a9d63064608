"""A rod that a weak motor must swing upright."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pulsatrix_jax.core import checks
from pulsatrix_jax.core.spaces import Box
from pulsatrix_jax.core.tuning.random import few_uniforms
from pulsatrix_jax.core.tuning.trigonometry import cos, sin
from pulsatrix_jax.envs.base import Environment
from pulsatrix_jax.envs.tasks import scenes


class PendulumPhysics(NamedTuple):
    """The state of `Pendulum`, in radians and seconds. The angle is 0 when upright."""

    angle: Array
    angular_velocity: Array


class Pendulum(Environment):
    """Gymnasium's Pendulum-v1: swing a rod upright with a weak motor. It never terminates.

    An action is a torque, `[1]`. An observation is `[3]`: the angle's cosine and sine, and the
    angular velocity.

        reward = -(angle**2 + 0.1 * angular_velocity**2 + 0.001 * torque**2)

    Args:
        max_steps: The step count at which an episode is truncated, or None.
        gravity: In m/s^2.
        mass: The rod's, in kg.
        length: The rod's, in m.
        max_torque: The bound of an action, in N m.
        max_speed: The limit of the angular velocity, in rad/s.
        time_step: The seconds per step.
    """

    max_steps: int | None = 200
    gravity: float = 10.0
    mass: float = 1.0
    length: float = 1.0
    max_torque: float = 2.0
    max_speed: float = 8.0
    time_step: float = 0.05

    @property
    def observation_space(self) -> Box:
        return Box.symmetric(1.0, 1.0, self.max_speed)

    @property
    def action_space(self) -> Box:
        return Box.symmetric(self.max_torque)

    def check_parameters(self) -> None:
        checks.check_finite(gravity=self.gravity)
        checks.check_limit(max_speed=self.max_speed)
        checks.check_positive(
            mass=self.mass, length=self.length, max_torque=self.max_torque, time_step=self.time_step
        )

    def initial_physics(self, key: Array) -> PendulumPhysics:
        turn, speed = few_uniforms(key, 2, -1, 1)
        return PendulumPhysics(math.pi * turn, speed)

    def physics_from(self, initial_state: Array) -> PendulumPhysics:
        x, y, angular_velocity = initial_state
        return PendulumPhysics(jnp.arctan2(y, x), angular_velocity)

    def dynamics(
        self, key: Array, physics: PendulumPhysics, action: Array
    ) -> tuple[PendulumPhysics, Array, bool]:
        (angle, speed), torque = physics, action[0].astype(physics.angle.dtype)
        cost = angle**2 + 0.1 * speed**2 + 0.001 * torque**2
        inertia = self.mass * self.length**2 / 3
        weight = self.mass * self.gravity * self.length / 2 * sin(angle)
        speed += self.time_step * (weight + torque) / inertia
        speed = speed.clip(-self.max_speed, self.max_speed)
        return PendulumPhysics(wrap_angle(angle + self.time_step * speed), speed), -cost, False

    def observe(self, physics: PendulumPhysics) -> Array:
        return jnp.stack([cos(physics.angle), sin(physics.angle), physics.angular_velocity])

    def draw(self, physics: PendulumPhysics) -> Array:
        return scenes.pendulum(physics.angle)


def wrap_angle(angle: Array) -> Array:
    """Bring an angle into [-pi, pi]. One that is already there is not rounded."""
    return angle - math.tau * jnp.round(angle / math.tau)
