"""The record of one environment step."""

from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array

from pulsatrix_jax.core.display import items_table
from pulsatrix_jax.core.types import PyTree


class Transition(struct.PyTreeNode):
    """One environment step, or a batch of steps whose leaves share their leading axes.

    Args:
        observation: What the agent saw.
        action: What it did.
        reward: What it got: a scalar for each step.
        next_observation: The true successor, never the first observation after a reset.
        terminated: Whether the task ended, so nothing follows. It wins if both flags are set.
        truncated: Whether the episode was cut short, so its value is still bootstrapped.
        extras: Any pytree to store with the step, such as a recurrent state.
    """

    observation: PyTree
    action: PyTree
    reward: Any
    next_observation: PyTree
    terminated: Any
    truncated: Any = False
    extras: PyTree = None

    @property
    def done(self) -> Array:
        """Whether the episode ended here, in either way."""
        return jnp.logical_or(self.terminated, self.truncated)

    def _repr_html_(self) -> str:
        # A scalar may stand for every step, so the first of these with any axes gives the batch's.
        shapes = (getattr(x, "shape", ()) for x in (self.terminated, self.truncated, self.reward))
        leading = next(filter(None, shapes), ())
        return items_table(f"{type(self).__name__}{list(leading) or ''}", self, leading)
