"""The default networks, as Flax Linen modules. Each takes observations with one batch axis."""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from pulsatrix_jax.core.types import Shape


def orthogonal(gain: float) -> Callable[..., Array]:
    """An orthogonal initialiser that is safe to vmap: a batched QR can deadlock jax 0.10's CPU."""

    def initialize(key: Array, shape: Shape, dtype: Any = jnp.float32) -> Array:
        def draw(key: Array) -> Array:
            return nn.initializers.orthogonal(gain)(key, shape, dtype)

        one_by_one = jax.custom_batching.sequential_vmap(draw)
        return lax.platform_dependent(key, cpu=one_by_one, default=draw)

    return initialize


class MLP(nn.Module):
    """Dense layers on flattened observations. `output_gain` scales the last layer's start."""

    outputs: int
    hidden_sizes: tuple[int, ...] = (64, 64)
    activation: Callable[[Array], Array] = jnp.tanh
    output_gain: float = 1.0

    @nn.compact
    def __call__(self, observations: Array) -> Array:
        x = observations.reshape(len(observations), -1).astype(jnp.float32)
        for size in self.hidden_sizes:
            x = self.activation(nn.Dense(size, kernel_init=orthogonal(math.sqrt(2)))(x))
        return nn.Dense(self.outputs, kernel_init=orthogonal(self.output_gain))(x)
