"""Arrays with leading axes `[num_steps, num_envs]`, written a cell or a row at a time."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from pulsatrix_jax.core import checks
from pulsatrix_jax.core.stored import Codec
from pulsatrix_jax.core.tuning.fusion import writable_dtype
from pulsatrix_jax.core.types import PyTree, Shape

Index = tuple[Array, Array]
"""A position on one axis, and whether it is in range."""


def empty(example: PyTree, shape: Shape) -> PyTree:
    """A table of zeros for each leaf of one cell."""
    return jax.tree.map(lambda x: jnp.zeros(shape + x.shape, writable_dtype(x.dtype)), example)


def check_index(name: str, position: ArrayLike, count: int) -> Index:
    """Raise `ValueError` if a concrete position is not below `count`."""
    index = checks.check_shape(name, position, ())
    return index, checks.require_index(name, index, count)


def write(tables: PyTree, index: tuple[Index, ...], values: PyTree) -> PyTree:
    """Set `tables[index]` leaf by leaf, unless a position is out of range."""
    # An invalid position goes past the end, where the write is dropped; a negative one would wrap.
    place = tuple(jnp.where(ok, i.astype(jnp.int32), checks.MAX_SIZE) for i, ok in index)
    return jax.tree.map(
        lambda table, x: table.at[place].set(x, mode="drop"), tables, viewed_like(values, tables)
    )


def viewed_like(tree: PyTree, example: PyTree) -> PyTree:
    """Bitcast each leaf to the dtype of its counterpart in `example`."""
    return jax.tree.map(
        lambda x, like: x if x.dtype == like.dtype else x.view(like.dtype), tree, example
    )


@dataclasses.dataclass(frozen=True)
class Viewed(Codec):
    """Saves a table in the dtype of its values, where it is held bitcast to another."""

    stored_dtype: DTypeLike
    leaf_dtype: DTypeLike

    def to_stored(self, leaves: Sequence[Array]) -> Sequence[Array]:
        return [leaves[0].view(self.stored_dtype)]

    def to_leaves(self, stored: Sequence[Array]) -> Sequence[Array]:
        return [stored[0].view(self.leaf_dtype)]
