"""An agent's functions as several shards: each has its own data, and all share the parameters."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pulsatrix_jax.core.nans import mean_if_any
from pulsatrix_jax.core.shards import shard, shard_count, shard_index, shard_mean
from pulsatrix_jax.core.trees import widen
from pulsatrix_jax.core.tuning.random import fast_split
from pulsatrix_jax.core.types import Metrics, PyTree


def sharded_initial_state(
    initial_state: Callable[[Any, Array], PyTree], num_shards: int, axes: PyTree
) -> Callable[..., PyTree]:
    """A function of `(agent, key)`. A shard's own parts get a leading axis and their own key."""

    def one_shard(agent: PyTree, key: Array) -> PyTree:
        return jax.tree.map(
            lambda axis, shared, own: shared if axis is None else own,
            axes,
            initial_state(agent, key),
            initial_state(agent, _own_key(key)),
            is_leaf=lambda axis: axis is None,
        )

    return shard(one_shard, num_shards, None, axes)


def in_shards(
    function: Callable[..., tuple[PyTree, Metrics]], num_shards: int, axes: PyTree
) -> Callable[..., tuple[PyTree, Metrics]]:
    """A function of `(agent, state, rows, progress)` that averages the shards' metrics.

    Each shard calls `function(agent, state, *rows, progress)`, on its columns of the `rows`.
    """

    def one_shard(agent: PyTree, state: PyTree, rows: PyTree, progress: Array) -> PyTree:
        key, own = fast_split(state.key)
        state, metrics = function(agent, with_fields(state, key=_own_key(own)), *rows, progress)
        return with_fields(state, key=key), jax.tree.map(_mean_where_known, metrics)

    def deal(x: Array) -> Array:
        return x.reshape(len(x), num_shards, -1, *x.shape[2:]).swapaxes(0, 1)

    sharded = shard(one_shard, num_shards, (None, axes, 0, None), (axes, None))
    return lambda agent, state, rows, progress: sharded(
        agent, state, jax.tree.map(deal, rows), progress
    )


def with_fields(state: PyTree, **fields: PyTree) -> PyTree:
    """Replace those of these fields that a state has, be it a dataclass or a named tuple."""
    children, structure = jax.tree.flatten_with_path(state, is_leaf=lambda x: x is not state)
    return jax.tree.unflatten(
        structure, [fields.get(getattr(key, "name", ""), x) for (key,), x in children]
    )


def _mean_where_known(metric: Array) -> Array:
    """Leave out shards that have no value yet, as with a return before any episode has ended."""
    metric = widen(metric)
    known = metric > -jnp.inf
    return mean_if_any(shard_mean(jnp.where(known, metric, 0)), shard_mean(widen(known)))


def _own_key(key: Array) -> Array:
    return fast_split(key, shard_count())[shard_index()]
