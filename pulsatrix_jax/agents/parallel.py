"""Any agent as several shards: each collects and learns from its own data, with shared params."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from pulsatrix_jax.core.keys import fast_split
from pulsatrix_jax.core.nans import mean_if_any
from pulsatrix_jax.core.shards import shard, shard_count, shard_index, shard_mean
from pulsatrix_jax.core.trees import widen

if TYPE_CHECKING:
    from pulsatrix_jax.agents.base import Agent, Metrics


def sharded_initial_state(agent: "Agent", key: Array) -> Any:
    """The state in which each shard's own parts have a leading axis, and a key of their own."""
    local = agent.one_shard()
    axes = agent.shard_axes(jax.eval_shape(local.initial_state, key))

    def initial_state(local: "Agent", key: Array) -> Any:
        return jax.tree.map(
            lambda axis, shared, own: shared if axis is None else own,
            axes,
            local.initial_state(key),
            local.initial_state(_own_key(key)),
            is_leaf=lambda axis: axis is None,
        )

    return shard(initial_state, agent.num_shards, None, axes)(local, key)


def sharded_update(agent: "Agent", state: Any, progress: Array) -> tuple[Any, "Metrics"]:
    """Update every shard, and average their metrics."""
    axes = agent.shard_axes(state)

    def update(local: "Agent", state: Any, progress: Array) -> tuple[Any, "Metrics"]:
        key, update_key = fast_split(state.key)
        state, metrics = local.update(_with_key(state, _own_key(update_key)), progress)
        return _with_key(state, key), jax.tree.map(_mean_where_known, metrics)

    sharded = shard(update, agent.num_shards, (None, axes, None), (axes, None))
    return sharded(agent.one_shard(), state, progress)


def _mean_where_known(metric: Array) -> Array:
    """Leave out shards that have no value yet, as with a return before any episode has ended."""
    metric = widen(metric)
    known = metric > -jnp.inf
    return mean_if_any(shard_mean(jnp.where(known, metric, 0)), shard_mean(widen(known)))


def _own_key(key: Array) -> Array:
    return fast_split(key, shard_count())[shard_index()]


def _with_key(state: Any, key: Array) -> Any:
    """`state.replace(key=key)`, for named tuples too."""
    place = (jax.tree_util.GetAttrKey("key"),)
    return jax.tree.map_with_path(lambda path, leaf: key if path == place else leaf, state)
