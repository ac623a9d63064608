"""Two hanging links with a motor between them (Sutton and Barto 1998, section 11.3)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pulsatrix_jax.core import checks
from pulsatrix_jax.core.spaces import Box, Discrete
from pulsatrix_jax.core.tuning.random import few_uniforms
from pulsatrix_jax.core.tuning.trigonometry import cos, sin
from pulsatrix_jax.envs.base import Environment
from pulsatrix_jax.envs.tasks import scenes
from pulsatrix_jax.envs.tasks.pendulum import wrap_angle


class AcrobotPhysics(NamedTuple):
    """The state of `Acrobot`, in radians and seconds.

    Attributes:
        shoulder: The upper link's angle: 0 when hanging.
        elbow: The lower link's angle to the upper: 0 when straight.
        shoulder_speed: The shoulder's angular velocity.
        elbow_speed: The elbow's angular velocity.
    """

    shoulder: Array
    elbow: Array
    shoulder_speed: Array
    elbow_speed: Array


class Acrobot(Environment):
    """Gymnasium's Acrobot-v1: swing up two equal links with a motor at the elbow.

    Actions 0, 1 and 2 apply `-torque`, none and `torque`. The reward is -1 a step, until the tip
    rises one link's length above the shoulder. An observation is `[6]`: the cosine and sine of
    each angle, then both angular velocities.

    Args:
        max_steps: The step count at which an episode is truncated, or None.
        gravity: In m/s^2.
        link_mass: Of each link, in kg.
        link_length: Of each link, in m.
        link_inertia: Each link's moment of inertia, in kg m^2.
        torque: The motor's, in N m.
        max_shoulder_speed: The limit of the shoulder's angular velocity, in rad/s.
        max_elbow_speed: The limit of the elbow's, in rad/s.
        time_step: The seconds per step.
    """

    max_steps: int | None = 500
    gravity: float = 9.8
    link_mass: float = 1.0
    link_length: float = 1.0
    link_inertia: float = 1.0
    torque: float = 1.0
    max_shoulder_speed: float = 4 * math.pi
    max_elbow_speed: float = 9 * math.pi
    time_step: float = 0.2

    @property
    def observation_space(self) -> Box:
        return Box.symmetric(1.0, 1.0, 1.0, 1.0, self.max_shoulder_speed, self.max_elbow_speed)

    @property
    def action_space(self) -> Discrete:
        return Discrete(3)

    def check_parameters(self) -> None:
        checks.check_finite(gravity=self.gravity, torque=self.torque)
        checks.check_limit(
            max_shoulder_speed=self.max_shoulder_speed, max_elbow_speed=self.max_elbow_speed
        )
        checks.check_positive(
            link_mass=self.link_mass,
            link_length=self.link_length,
            link_inertia=self.link_inertia,
            time_step=self.time_step,
        )

    def initial_physics(self, key: Array) -> AcrobotPhysics:
        return AcrobotPhysics(*few_uniforms(key, 4, -0.1, 0.1))

    def physics_from(self, initial_state: Array) -> AcrobotPhysics:
        shoulder, elbow = jnp.arctan2(initial_state[1:4:2], initial_state[0:4:2])
        return AcrobotPhysics(shoulder, elbow, *initial_state[4:])

    def dynamics(
        self, key: Array, physics: AcrobotPhysics, action: Array
    ) -> tuple[AcrobotPhysics, Array, Array]:
        torque = self.torque * (action - 1).astype(physics.elbow.dtype)

        def moved(rates: AcrobotPhysics, share: float) -> AcrobotPhysics:
            return jax.tree.map(lambda x, dx: x + share * self.time_step * dx, physics, rates)

        # One step of the classic fourth-order Runge-Kutta method.
        slopes = [self._rates(physics, torque)]
        for share in (0.5, 0.5, 1.0):
            slopes.append(self._rates(moved(slopes[-1], share), torque))
        new = moved(jax.tree.map(lambda a, b, c, d: a + 2 * (b + c) + d, *slopes), 1 / 6)

        new = AcrobotPhysics(
            wrap_angle(new.shoulder),
            wrap_angle(new.elbow),
            new.shoulder_speed.clip(-self.max_shoulder_speed, self.max_shoulder_speed),
            new.elbow_speed.clip(-self.max_elbow_speed, self.max_elbow_speed),
        )
        is_up = cos(new.shoulder) + cos(new.shoulder + new.elbow) < -1
        return new, jnp.where(is_up, 0.0, -1.0), is_up

    def observe(self, physics: AcrobotPhysics) -> Array:
        angles = [f(angle) for angle in physics[:2] for f in (cos, sin)]
        return jnp.stack([*angles, *physics[2:]])

    def draw(self, physics: AcrobotPhysics) -> Array:
        return scenes.acrobot(physics.shoulder, physics.elbow)

    def _rates(self, physics: AcrobotPhysics, torque: Array) -> AcrobotPhysics:
        """Solve `[[a, b], [b, c]] @ accelerations = forces`, the arm's equations of motion."""
        shoulder, elbow, shoulder_speed, elbow_speed = physics
        coupling = self.link_mass * self.link_length**2 / 2
        c = self.link_inertia + coupling / 2
        b = c + coupling * cos(elbow)
        a = 2 * (b + coupling)

        moment = self.link_mass * self.gravity * self.link_length / 2
        outer_weight = moment * sin(shoulder + elbow)
        twist = coupling * sin(elbow)
        at_elbow = torque - twist * shoulder_speed**2 - outer_weight
        at_shoulder = (
            twist * elbow_speed * (elbow_speed + 2 * shoulder_speed)
            - 3 * moment * sin(shoulder)
            - outer_weight
        )
        determinant = a * c - b**2
        return AcrobotPhysics(
            shoulder_speed,
            elbow_speed,
            (c * at_shoulder - b * at_elbow) / determinant,
            (a * at_elbow - b * at_shoulder) / determinant,
        )
