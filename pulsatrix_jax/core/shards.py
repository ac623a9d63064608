"""Data parallelism: one function on several shards of data, spread over devices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AxisType, Mesh, PartitionSpec

from pulsatrix_jax.core import checks
from pulsatrix_jax.core.types import PyTree

DEVICE_AXIS, _LOCAL_AXIS = "pulsatrix_devices", "pulsatrix_local_shards"

# The axes that span the shards. A user context is part of jit's cache key.
_axes = jax.make_user_context(())


def shard(
    function: Callable[..., PyTree], num_shards: int, in_axes: PyTree = 0, out_axes: PyTree = 0
) -> Callable[..., PyTree]:
    """Data parallelism: `jax.vmap` over shards that are spread evenly over the devices.

    Inside, a gradient is the shard's own, and `shard_mean` averages it. `standardize`,
    `RunningMoments`, `Normalizer`, `Prioritized` and `agents.adam_step` take all shards into
    account.

    Args:
        function: What each shard runs. It may not call `shard` itself.
        num_shards: The number of shards, which may exceed the number of devices.
        in_axes: As for `vmap`: 0 for an argument with a row per shard, None for one all share.
        out_axes: Likewise for the outputs. A shared one must not differ by shard.

    Returns:
        A jitted function of the same positional arguments.

    >>> shard(shard_mean, 2, out_axes=None)(jnp.array([1.0, 3.0])).item()
    2.0
    """
    num_shards = checks.check_size("num_shards", num_shards)
    mesh, in_axes = shard_mesh(num_shards), tuple(in_axes) if type(in_axes) is list else in_axes
    # vmap is used even for one shard per device: it raises if a shared output differs by shard.
    local = jax.vmap(function, in_axes, out_axes, _LOCAL_AXIS, num_shards // mesh.size)
    specs = {"in_specs": partition_specs(in_axes), "out_specs": partition_specs(out_axes)}

    @jax.jit
    @functools.wraps(function)
    def sharded(*arguments: PyTree) -> PyTree:
        if _axes.value:
            raise ValueError("shard: it is already running; shards cannot be nested")
        _check_rows(arguments, in_axes, num_shards)
        try:
            if mesh.size == 1:
                with _axes((_LOCAL_AXIS,)):
                    return local(*arguments)
            with _axes((_LOCAL_AXIS, DEVICE_AXIS)):
                return jax.shard_map(local, mesh=mesh, check_vma=False, **specs)(*arguments)
        except ValueError as error:
            if "out_axes" in str(error):
                error.add_note("A shared output must not differ by shard: use pj.shard_mean.")
            raise

    return sharded


def shard_mean(tree: PyTree) -> PyTree:
    """Average over the shards, like `lax.pmean`.

    Args:
        tree: This shard's arrays.

    Returns:
        The elementwise means, of the same shapes. Outside `shard`, `tree` itself.
    """
    return functools.reduce(lax.pmean, _axes.value, tree)


def shard_max(tree: PyTree) -> PyTree:
    """Take the maximum over the shards, like `lax.pmax`.

    Args:
        tree: This shard's arrays.

    Returns:
        The elementwise maxima, of the same shapes. Outside `shard`, `tree` itself.
    """
    return functools.reduce(lax.pmax, _axes.value, tree)


def shard_count() -> int:
    """Count the shards.

    Returns:
        A static number: 1 outside `shard`.
    """
    return lax.axis_size(_axes.value)


def shard_index() -> Array:
    """Identify this shard, such as for a seed or a key of its own.

    Returns:
        An int32 scalar below `shard_count()`: 0 outside `shard`.
    """
    index = jnp.int32(0)
    for axis in reversed(_axes.value):
        index = index * lax.axis_size(axis) + lax.axis_index(axis)
    return index


def usable_devices() -> list[Any]:
    """The devices of all processes, unless `jax.default_device` names one or a platform."""
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.devices(default) if default is None or isinstance(default, str) else [default]


def device_mesh(count: int) -> Mesh:
    """The first `count` usable devices, on one axis."""
    return Mesh(usable_devices()[:count], (DEVICE_AXIS,), axis_types=(AxisType.Auto,))


def shard_mesh(num_shards: int) -> Mesh:
    """A mesh of the most devices over which the shards divide evenly."""
    available = len(usable_devices())
    if jax.process_count() > 1 and num_shards % available:
        raise ValueError(
            f"num_shards: expected a multiple of the {available} devices of all processes, "
            f"got {num_shards}"
        )
    return device_mesh(max(n for n in range(1, available + 1) if num_shards % n == 0))


def partition_specs(axes: PyTree, leading: int = 0) -> PyTree:
    """Turn axes of 0 or None into `PartitionSpec`s, for arrays with `leading` more axes."""

    def convert(axis: int | None) -> PartitionSpec:
        if axis not in (0, None):
            raise ValueError(f"in_axes and out_axes: expected 0 or None, got {axis!r}")
        return PartitionSpec() if axis is None else PartitionSpec(*[None] * leading, DEVICE_AXIS)

    return jax.tree.map(convert, axes, is_leaf=_is_none)


def _check_rows(arguments: tuple[PyTree, ...], in_axes: PyTree, num_shards: int) -> None:
    mapped = jax.tree.map(
        lambda axis, part: None if axis is None else part, in_axes, arguments, is_leaf=_is_none
    )
    for path, leaf in jax.tree.leaves_with_path(mapped):
        name = f"arguments{jax.tree_util.keystr(path)}"
        checks.check_shape(name, leaf, (num_shards, *leaf.shape[1:]))


def _is_none(node: Any) -> bool:
    return node is None
