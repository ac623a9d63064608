"""Value losses. Each gives one loss per sample, to minimise; targets carry no gradient."""

from jax import Array, lax
from jax.typing import ArrayLike

from pulsatrix_jax.losses.inputs import aligned


def value_loss(*, values: ArrayLike, targets: ArrayLike, mask: ArrayLike | None = None) -> Array:
    """The squared error `(values - targets) ** 2 / 2`."""
    values, targets = aligned(mask, values=values, targets=targets)
    return (values - lax.stop_gradient(targets)) ** 2 / 2
