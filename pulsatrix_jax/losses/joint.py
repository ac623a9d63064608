"""Distributions over the actions of any space."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import log_ndtr
from jax.typing import ArrayLike

from pulsatrix_jax.core import checks
from pulsatrix_jax.core.spaces import Space
from pulsatrix_jax.core.trees import widen
from pulsatrix_jax.core.tuning.random import fast_split
from pulsatrix_jax.core.types import PyTree
from pulsatrix_jax.losses.distributions import Distribution, Gaussian


class RoundedGaussian(Gaussian):
    """A `Gaussian` whose samples are rounded to whole numbers. Its `entropy` is the Gaussian's.

    Args:
        mean: `[*batch, size]`.
        log_std: `[*batch, size]` or `[size]`.
    """

    def sample_from(self, noise: Array) -> Array:
        return super().sample_from(noise).round()

    def mode(self) -> Array:
        return super().mode().round()

    def log_prob(self, actions: ArrayLike) -> Array:
        actions = widen(checks.check_shape("actions", actions, jnp.shape(self.mean)))
        # The probability is a difference of two CDFs. Mirror it into the lower tail, where both
        # are small, so that the subtraction keeps its precision.
        distance, precision = abs(actions - widen(self.mean)), jnp.exp(-self._log_std())
        near, far = (log_ndtr((edge - distance) * precision) for edge in (0.5, -0.5))
        # If std is above 50 the CDFs are too close even there, so use the density instead.
        is_wide = precision < 0.02
        mass = near + jnp.log(-jnp.expm1(jnp.where(is_wide, -1, far - near)))
        density = jax.scipy.stats.norm.logpdf(distance * precision) - self._log_std()
        return jnp.where(is_wide, density, mass).sum(-1)


class Joint(Distribution):
    """Independent distributions over the arrays of a space's elements.

    Args:
        parts: One for each of `space.parts`, whose samples are flat: `[*batch, size]`.
        space: The space that gives samples their structure and shapes.
    """

    parts: tuple[Any, ...]
    space: Space

    def noise(self, key: Array) -> PyTree:
        keys = fast_split(key, len(self.parts))
        return tuple(part.noise(k) for part, k in zip(self.parts, keys, strict=True))

    def sample_from(self, noise: PyTree) -> PyTree:
        return self._shaped([x.sample_from(n) for x, n in zip(self.parts, noise, strict=True)])

    def mode(self) -> PyTree:
        return self._shaped([part.mode() for part in self.parts])

    def log_prob(self, actions: PyTree) -> Array:
        actions = self.space.check_batch("actions", actions)
        batch = self.space.batch_shape("actions", actions)
        arrays = [
            x.reshape(*batch, space.size) for _, space, x in self.space.split("actions", actions)
        ]
        return self._total([part.log_prob(x) for part, x in zip(self.parts, arrays, strict=True)])

    def entropy(self) -> Array:
        """The sum of the parts' entropies.

        Returns:
            `[*batch]`, in nats.
        """
        return self._total([part.entropy() for part in self.parts])

    def _shaped(self, arrays: list[Array]) -> PyTree:
        pairs = zip(arrays, self.space.parts, strict=True)
        return self.space.join(x.reshape((*x.shape[:-1], *space.shape)) for x, space in pairs)

    def _total(self, terms: list[Array]) -> Array:
        """Sum the parts' terms. A discrete part has one per entry, so those are summed first."""
        pairs = zip(terms, self.space.parts, strict=True)
        return jnp.stack([x.sum(-1) if space.choices else x for x, space in pairs]).sum(0)
