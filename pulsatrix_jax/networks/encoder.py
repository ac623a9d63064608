"""Networks that read any observation space."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from pulsatrix_jax.core.spaces import ArraySpace, Space
from pulsatrix_jax.core.types import PyTree
from pulsatrix_jax.networks.convolution import ConvNet, has_channels_first
from pulsatrix_jax.networks.modes import mode_arguments

Convolutions = tuple[tuple[int, int, int], ...]


class _Size(NamedTuple):
    least_side: int
    convolutions: Convolutions


# Largest first: DQN's (Mnih et al. 2015), one between, and MinAtar's (Young and Tian 2019).
_SIZES = (
    _Size(36, ((32, 8, 4), (64, 4, 2), (64, 3, 1))),
    _Size(16, ((16, 4, 2), (32, 3, 2))),
    _Size(3, ((16, 3, 1),)),
)
IMAGE_FEATURES = 128


class Encoded(nn.Module):
    """A network behind an encoder of observations. `with_encoder` builds it.

    Args:
        head: Takes the joined features `[n, width]`, then any further inputs.
        choices: For each array of an observation, the counts of its categories, or None.
        convolutions: For each, the layers of its `ConvNet`, or None.
        dtype: What the encoder computes in.
    """

    head: nn.Module
    choices: tuple[tuple[int, ...] | None, ...]
    convolutions: tuple[Convolutions | None, ...]
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, observations: PyTree, *inputs: Array, train: bool = False) -> Array:
        """Give what `head` does for observations with leaves `[n, ...]`."""
        parts = zip(jax.tree.leaves(observations), self.choices, self.convolutions, strict=True)
        features = jnp.concatenate([self._encode(*part).astype(self.dtype) for part in parts], 1)
        return self.head(features, *inputs, **mode_arguments(self.head, train))

    def _encode(
        self, x: Array, choices: tuple[int, ...] | None, layers: Convolutions | None
    ) -> Array:
        if layers:
            network = ConvNet(IMAGE_FEATURES, layers, (), 2**0.5, x.ndim == 5, self.dtype)
            return nn.relu(network(x))
        x = x.reshape(len(x), -1)
        if choices:
            categories = np.concatenate([np.arange(n, dtype=np.int32) for n in choices])
            return jnp.repeat(x.astype(jnp.int32), np.array(choices), 1) == categories[None]
        return x


def with_encoder(space: Space, network: nn.Module) -> nn.Module:
    """Let a network for flat vectors read any observations.

    Discrete parts become one-hot, images pass through a `ConvNet`, the rest is flattened, and all
    are joined. An image is a `Box` of three axes, or four if stacked, or two if it is uint8.

    Args:
        space: The space of the observations.
        network: Takes features `[n, width]`, then any further inputs.

    Returns:
        A network on observations with leaves `[n, ...]`.
    """
    choices = tuple(part.choices for part in space.parts)
    return Encoded(network, choices, tuple(map(_convolutions, space.parts)))


def default_network(space: Space, network: nn.Module, encode: bool = True) -> nn.Module:
    """Put an encoder before an `MLP`, unless that can read the observations as they are.

    Args:
        space: The space of the observations.
        network: An `MLP`.
        encode: An agent's `encode_observations`.

    Returns:
        A network on observations with leaves `[n, ...]`.
    """
    return with_encoder(space, network) if encode and needs_encoder(space) else network


def needs_encoder(space: Space) -> bool:
    """Whether a space has categories or images, which should not be read as plain numbers."""
    return any(part.choices or is_image(part) for part in space.parts)


def is_image(space: ArraySpace) -> bool:
    """Whether the default networks read an array through a `ConvNet`."""
    return _convolutions(space) is not None


def _convolutions(space: ArraySpace) -> Convolutions | None:
    shape = space.shape[-3:]
    is_grey = len(shape) == 2 and space.dtype == jnp.uint8 and min(shape) >= 8
    if space.choices or not (is_grey or len(space.shape) in (3, 4)):
        return None
    side = min(shape[1:] if has_channels_first(shape) else shape[:2])
    return next((size.convolutions for size in _SIZES if side >= size.least_side), None)
