"""Spaces of categories."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from pulsatrix_jax.core import checks
from pulsatrix_jax.core.spaces.base import ArraySpace, comparable
from pulsatrix_jax.core.tuning.random import fast_key
from pulsatrix_jax.core.types import Shape


class _Categories(ArraySpace):
    """Each entry is a whole number from 0 up to, but not including, its count in `nvec`."""

    @property
    def shape(self) -> Shape:
        """The shape of one element."""
        return np.shape(self.nvec)

    @property
    def dtype(self) -> DTypeLike:
        """The dtype of one element."""
        return jnp.int32

    @property
    def low(self) -> int:
        """The least value of every entry."""
        return 0

    @property
    def high(self) -> np.ndarray:
        """The greatest value of each entry."""
        return np.array(self.nvec, np.int32) - 1

    @property
    def choices(self) -> tuple[int, ...]:
        return tuple(np.ravel(self.nvec).tolist())

    def sample(self, key: Array, batch_shape: Shape = ()) -> Array:
        shape = (*batch_shape, *self.shape)
        counts = np.array(self.nvec, np.int32, ndmin=len(shape))
        return jax.random.randint(fast_key(key), shape, 0, counts, self.dtype)

    def contains(self, value: ArrayLike) -> Array:
        checks.leading_shape("value", value, self.shape)
        return self._holds(comparable(value))

    def project(self, action: Array) -> Array:
        return action.astype(self.dtype)

    def stacked(self, count: int, with_zeros: bool) -> ArraySpace:
        return MultiDiscrete((self.nvec,) * count)

    def _holds(self, x: Any) -> Any:
        """Operators and array methods alone, so that it serves NumPy and traced arrays."""
        if x.dtype.itemsize < 4:
            x = x.astype(np.float32)
        high = np.array(self.high, x.dtype, ndmin=x.ndim)
        return ((x >= 0) & (x <= high) & (x == x.round())).all(self._axes)


class Discrete(_Categories):
    """The integers from 0 to `n - 1`.

    Args:
        n: The number of categories.
    """

    n: int = struct.field(pytree_node=False)

    def __post_init__(self) -> None:
        checks.normalize_sizes(self, "n")

    @property
    def nvec(self) -> int:
        """`n`, as a `MultiDiscrete` of shape `()` would give it."""
        return self.n

    @property
    def shape(self) -> Shape:
        return ()

    def check_actions(self, actions: ArrayLike, batch_shape: Shape) -> tuple[Any, ArrayLike]:
        array = checks.check_shape("action", actions, batch_shape, (*batch_shape, 1))
        if array.shape != batch_shape:
            array = checks.keep_concrete(array).reshape(batch_shape)
        return array, checks.require_index("action", array, self.n)


class MultiDiscrete(_Categories):
    """Arrays of categories, whose entry `i` is an integer from 0 to `nvec[i] - 1`.

    >>> MultiDiscrete((3, 2, 5)).contains([2, 1, 4]).item()
    True

    Args:
        nvec: The number of categories of each entry. It has the shape of an element.
    """

    nvec: tuple[Any, ...] = struct.field(pytree_node=False)

    def __post_init__(self) -> None:
        if not np.ndim(self.nvec) or not np.size(self.nvec):
            raise ValueError(
                f"nvec: expected a count for each entry, as in (3, 2), got {self.nvec}"
            )
        object.__setattr__(self, "nvec", _nested_sizes(self.nvec))

    def check_actions(self, actions: ArrayLike, batch_shape: Shape) -> tuple[Any, ArrayLike]:
        array = checks.check_shape("action", actions, (*batch_shape, *self.shape))
        expected = f"whole numbers from 0, below {self.nvec}"
        return array, checks.require("action", expected, self._holds, array)


def _nested_sizes(counts: Any) -> Any:
    return (
        tuple(map(_nested_sizes, counts)) if np.ndim(counts) else checks.check_size("nvec", counts)
    )
