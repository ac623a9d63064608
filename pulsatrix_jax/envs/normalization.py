"""Running statistics that bring observations and rewards to a scale of about 1."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from pulsatrix_jax.core import checks
from pulsatrix_jax.core.loops import scan
from pulsatrix_jax.core.moments import RunningMoments
from pulsatrix_jax.core.spaces.scale import ActionScale
from pulsatrix_jax.core.transition import Transition
from pulsatrix_jax.core.trees import widen
from pulsatrix_jax.core.types import PyTree, Scalar
from pulsatrix_jax.envs.vector import VectorEnv

MAX_MEAN_RETURN = 10.0


class Normalizer(struct.PyTreeNode):
    """Brings observations, rewards and actions to a scale of about 1.

    It changes only in `update`, so it belongs in an agent's state and is frozen in evaluation.
    Environments and buffers keep the raw values.

    Attributes:
        observations: `RunningMoments` for each array of an observation, or None to leave it alone.
        returns: The moments of the discounted return, or None.
        running_returns: Each environment's discounted return so far, `[num_envs]`, or None.
        actions: The `ActionScale` that the networks were made for, or None.
    """

    observations: PyTree
    returns: RunningMoments | None
    running_returns: Array | None
    actions: ActionScale | None = None

    @classmethod
    def create(
        cls,
        envs: VectorEnv,
        observations: bool = True,
        rewards: bool = True,
        *,
        actions: bool = False,
        categories: bool = False,
    ) -> Self:
        """Make a normaliser that has seen nothing. What is switched off costs nothing.

        Args:
            envs: The environments whose steps it will see.
            observations: Whether to bring observations to mean 0 and variance 1.
            rewards: Whether to divide rewards by the spread of their discounted sum.
            actions: Whether to keep the bounds of continuous actions.
            categories: Whether discrete observations are normalised too, as if quantities.

        Returns:
            The normaliser.
        """
        space = envs.observation_space
        moments = space.join(
            RunningMoments.empty(part.shape) if categories or not part.choices else None
            for part in space.parts
        )
        has_bounds = not all(part.choices for part in envs.action_space.parts)
        return cls(
            moments if observations else None,
            RunningMoments.empty() if rewards else None,
            jnp.zeros(envs.num_envs, jnp.float32) if rewards else None,
            ActionScale.of(envs.action_space) if actions and has_bounds else None,
        )

    def update(self, steps: Transition, gamma: Scalar = 0.99) -> Self:
        """Take in the next rollout.

        Args:
            steps: With leaves `[num_steps, num_envs, ...]`.
            gamma: The discount of the return.

        Returns:
            The updated normaliser.
        """
        checks.check_fraction(gamma=gamma)
        new = self.replace(
            observations=self._map(
                lambda moments, x: moments and moments.update(x), steps.observation
            )
        )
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

    def observation(self, observations: PyTree) -> PyTree:
        """Normalise observations, and clip them to 10 standard deviations.

        Args:
            observations: With leaves `[*batch, ...]`.

        Returns:
            The same shapes, in float32 where normalised.
        """
        return self._map(lambda moments, x: moments.normalize(x) if moments else x, observations)

    def reward(self, rewards: Array) -> Array:
        """Divide rewards by one positive number, which keeps their order and the best policy.

        That is the standard deviation of the return, or a tenth of its mean's size if that is more.

        Args:
            rewards: Of any shape.

        Returns:
            The same shape.
        """
        if self.returns is None:
            return rewards
        scale = jnp.maximum(self.returns.std, abs(self.returns.mean) / MAX_MEAN_RETURN)
        return widen(rewards) / scale

    def unit_actions(self, actions: PyTree) -> PyTree:
        """Bring continuous actions from their bounds to [-1, 1], if it keeps those.

        Args:
            actions: With leaves `[*batch, ...]`.

        Returns:
            The same shapes.
        """
        return actions if self.actions is None else self.actions.to_unit(actions)

    def shard_axes(self) -> PyTree:
        """Say how the normaliser is sharded.

        Returns:
            0 for `running_returns`, which each shard has to itself, and None for the rest.
        """
        return type(self)(None, None, 0, None)  # type: ignore[arg-type]

    def _map(self, function: Callable[[Any, Any], Any], observations: PyTree) -> PyTree:
        def is_part(node: Any) -> bool:
            return node is None or isinstance(node, RunningMoments)

        return jax.tree.map(function, self.observations, observations, is_leaf=is_part)
