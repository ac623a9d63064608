"""The record of one environment step."""

from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array

from pulsatrix_jax.core.types import PyTree


class Transition(struct.PyTreeNode):
    """One step, or a batch of steps whose leaves share their leading axes.

    `terminated` means that the task ended, so nothing follows. `truncated` means that the episode
    was cut short, so its value goes on. If both are set, `terminated` wins. `next_observation` is
    the true successor, never the first observation after a reset. `extras` is any pytree that
    should be stored with the step, such as a recurrent state.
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
