"""Shuffle a batch and cut it into equal parts."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from pulsatrix_jax.core import checks
from pulsatrix_jax.core.tuning.random import random_permutations
from pulsatrix_jax.core.types import PyTree


def minibatches(key: Array, batch: PyTree, num_minibatches: int, num_epochs: int = 1) -> PyTree:
    """Shuffle a batch into minibatches, so that each row appears exactly once in every epoch.

    Args:
        key: A random key.
        batch: With leaves `[rows, ...]`. A scalar leaf stands for every row.
        num_minibatches: The minibatches per epoch: a divisor of `rows`.
        num_epochs: The passes over the batch, each in a new order.

    Returns:
        Leaves `[num_epochs * num_minibatches, rows / num_minibatches, ...]`, ready for a scan.
    """
    num_minibatches = checks.check_size("num_minibatches", num_minibatches)
    num_epochs = checks.check_size("num_epochs", num_epochs)
    return _minibatches(key, checks.as_arrays("batch", batch), num_minibatches, num_epochs)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _minibatches(key: Array, batch: PyTree, num_minibatches: int, num_epochs: int) -> PyTree:
    batch = jax.tree.map(jnp.asarray, batch)
    leaves = jax.tree.leaves_with_path(batch)
    rows = next((len(leaf) for _, leaf in leaves if leaf.ndim), 0)
    if not rows:
        raise ValueError("batch: expected arrays with a leading axis of rows")
    # As in a buffer's add, a scalar stands for every row.
    batch = jax.tree.map(lambda x: x if x.ndim else jnp.broadcast_to(x, (rows,)), batch)
    for path, leaf in leaves:
        checks.check_shape(f"batch{jax.tree_util.keystr(path)}", leaf, (rows, *leaf.shape[1:]), ())
    checks.check_divides("num_minibatches", num_minibatches, rows)
    order = random_permutations(key, num_epochs, rows)
    order = order.reshape(num_epochs * num_minibatches, rows // num_minibatches)
    return jax.tree.map(lambda leaf: leaf.at[order].get(mode="promise_in_bounds"), batch)
