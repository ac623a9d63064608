"""Means and variances over all shards, in which equal values have a variance of exactly 0."""

from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pulsatrix_jax.core import checks
from pulsatrix_jax.core.counters import compensated_add
from pulsatrix_jax.core.shards import shard_count, shard_max, shard_mean
from pulsatrix_jax.core.types import Shape

CLIP = 10.0


def centre(rows: Array, mask: Array | None = None) -> tuple[Array, Array, Array, Array]:
    """Take the mean out of the `rows` that `mask` marks. Gives `(origin, mean, centred, variance)`.

    The mean is measured from `origin`, one of the rows. Measured from 0, its rounding error would
    be left in every row of a constant, and a division by their spread would turn that into 1.
    """
    real = True if mask is None else mask
    origin = rows[:1].sum(0) if mask is None else rows.max(0, initial=-jnp.inf, where=mask)
    origin = shard_max(lax.stop_gradient(origin))
    count = len(rows) if mask is None else shard_mean(mask.sum(0, dtype=rows.dtype))

    def average(values: Array) -> Array:
        return shard_mean(values.sum(0)) / jnp.where(count > 0, count, 1)

    offsets = jnp.where(real, rows - origin[None], 0)
    mean = average(offsets)
    centred = jnp.where(real, offsets - mean[None], 0)
    return origin, mean, centred, average(centred**2)


class RunningMoments(struct.PyTreeNode):
    """The mean and variance of all values seen. Before any, they are 0 and 1."""

    mean: Array
    variance: Array
    count: Array
    """How many values were seen, as a float32."""
    residuals: Any = None
    """What rounding has left out of the three, so that late and small updates still count."""

    def __post_init__(self) -> None:
        if self.residuals is None:
            moments = self.mean, self.variance, self.count
            object.__setattr__(self, "residuals", tuple(map(jnp.zeros_like, moments)))

    @classmethod
    def empty(cls, shape: Shape = ()) -> Self:
        """The moments of no values, each of this shape."""
        return cls(jnp.zeros(shape, jnp.float32), jnp.ones(shape, jnp.float32), jnp.float32(0))

    def update(self, values: Any) -> Self:
        """Take in values with any leading axes, by merging moments (Chan et al. 1979)."""
        values = self._check(values)
        if not values.size:
            return self
        rows = values.reshape(-1, *self.mean.shape)
        origin, offset, _, spread = centre(rows)
        added = float(len(rows) * shard_count())
        share = added / (self.count + added)
        shift = (origin - self.mean) + (offset - self.residuals[0])
        before = jnp.where(self.count > 0, self.variance, 0)
        widening = (1 - share) * shift * shift + spread - before
        (mean, variance, count), residuals = zip(
            *map(
                compensated_add,
                (self.mean, before, self.count),
                self.residuals,
                (share * shift, share * widening, added),
            ),
            strict=True,
        )
        variance = jnp.maximum(variance, 0)
        return self.replace(mean=mean, variance=variance, count=count, residuals=residuals)

    @property
    def std(self) -> Array:
        """The standard deviation, kept above 0."""
        return jnp.sqrt(self.variance + 1e-8)

    def normalize(self, values: Any) -> Array:
        """Return `(values - mean) / std`, clipped to [-10, 10]."""
        values = self._check(values)
        mean, std = (jnp.broadcast_to(x, values.shape) for x in (self.mean, self.std))
        return ((values - mean) / std).clip(-CLIP, CLIP)

    def _check(self, values: Any) -> Array:
        checks.leading_shape("values", values, self.mean.shape)
        return jnp.asarray(checks.as_array("values", values), jnp.float32)
