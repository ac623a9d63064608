"""Running statistics that bring observations and rewards to a scale of about 1."""

from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from pulsatrix_jax.core import checks
from pulsatrix_jax.core.loops import scan
from pulsatrix_jax.core.moments import RunningMoments
from pulsatrix_jax.core.transition import Transition
from pulsatrix_jax.core.trees import widen
from pulsatrix_jax.envs.vector import VectorEnv

MAX_MEAN_RETURN = 10.0


class Normalizer(struct.PyTreeNode):
    """Normalises observations, and divides rewards by the spread of their discounted sum.

    It changes only in `update`, so it belongs in an agent's state and is frozen in evaluation.
    Environments and buffers keep the raw values.
    """

    observations: RunningMoments | None
    returns: RunningMoments | None
    running_returns: Array | None

    @classmethod
    def create(cls, envs: VectorEnv, observations: bool = True, rewards: bool = True) -> Self:
        """A normaliser for `envs`. A part that is switched off changes and costs nothing."""
        return cls(
            RunningMoments.empty(envs.observation_space.shape) if observations else None,
            RunningMoments.empty() if rewards else None,
            jnp.zeros(envs.num_envs, jnp.float32) if rewards else None,
        )

    def update(self, steps: Transition, gamma: Any = 0.99) -> Self:
        """Take in the next rollout, whose leaves are `[num_steps, num_envs, ...]`."""
        checks.check_fraction(gamma=gamma)
        new = self
        if self.observations is not None:
            new = new.replace(observations=self.observations.update(steps.observation))
        if self.returns is not None and self.running_returns is not None:
            rewards, *ends = checks.as_arrays(
                "steps", (steps.reward, steps.terminated, steps.truncated)
            )
            rewards = jnp.asarray(rewards, jnp.float32)
            checks.check_shape("reward", rewards, (*rewards.shape[:1], len(self.running_returns)))

            def accumulate(earlier: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
                total = jnp.float32(gamma) * earlier + step[0]
                return jnp.where(step[1], 0, total), total

            running, totals = scan(
                accumulate, self.running_returns, (rewards, jnp.logical_or(*ends))
            )
            new = new.replace(returns=self.returns.update(totals), running_returns=running)
        return new

    def observation(self, observations: Array) -> Array:
        """Normalise observations with any leading axes."""
        return (
            observations if self.observations is None else self.observations.normalize(observations)
        )

    def reward(self, rewards: Array) -> Array:
        """Divide rewards by one positive number, which keeps their order and the best policy.

        That is the standard deviation of the return, or a tenth of its mean's size if that is more.
        """
        if self.returns is None:
            return rewards
        scale = jnp.maximum(self.returns.std, abs(self.returns.mean) / MAX_MEAN_RETURN)
        return widen(rewards) / scale
