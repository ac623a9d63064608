"""Uniform experience replay (Lin 1992; Mnih et al. 2015)."""

from typing import Self

import jax.numpy as jnp
from jax import ShapeDtypeStruct
from jax.typing import ArrayLike

from pulsatrix_jax.buffers.base import RingBuffer
from pulsatrix_jax.buffers.fields import Fields
from pulsatrix_jax.buffers.ring import Ring
from pulsatrix_jax.core import checks
from pulsatrix_jax.core.keys import key_from_seed
from pulsatrix_jax.core.transition import Transition
from pulsatrix_jax.core.types import PyTree


class ReplayBuffer(RingBuffer):
    """Uniform experience replay of the newest `capacity` items. Build one with `create` or `like`.

    >>> buffer = ReplayBuffer.like(0, capacity=3).add(jnp.arange(5))
    >>> buffer.contents().tolist()
    [2, 3, 4]
    """

    @classmethod
    def create(
        cls, capacity: int, observation_dim: int, action_dim: int, seed: ArrayLike = 42
    ) -> Self:
        """Make an empty buffer of `Transition`s with flat float32 observations and actions.

        Args:
            capacity: The most transitions that are kept.
            observation_dim: The length of an observation.
            action_dim: The length of an action: 1 for a discrete one.
            seed: Seeds the key that `sample` uses; see `key_from_seed`.

        Returns:
            The buffer.
        """
        observation, action = (
            ShapeDtypeStruct((checks.check_size(name, width),), jnp.float32)
            for name, width in (("observation_dim", observation_dim), ("action_dim", action_dim))
        )
        reward = ShapeDtypeStruct((), jnp.float32)
        return cls.like(Transition(observation, action, reward, observation, False), capacity, seed)

    @classmethod
    def like(cls, example: PyTree, capacity: int, seed: ArrayLike = 42) -> Self:
        """Make an empty buffer for any pytree of arrays.

        Args:
            example: One item, which gives the structure, shapes and dtypes. It is not stored.
            capacity: The most items that are kept.
            seed: Seeds the key that `sample` uses; see `key_from_seed`.

        Returns:
            The buffer.
        """
        capacity = checks.check_size("capacity", capacity)
        return cls(key_from_seed(seed), Ring.empty(Fields.of(example), capacity))
