"""Loops that work under `shard_map`, whose carries must keep the axes that they vary over."""

from collections.abc import Callable, Hashable, Iterable

import jax
from jax import Array, lax

from pulsatrix_jax.core.types import PyTree


def varying(tree: PyTree, axis_name: str | tuple[str, ...]) -> PyTree:
    """Inside `shard_map`, mark every leaf as varying between shards, unless it already does.

    Args:
        tree: Any pytree of arrays.
        axis_name: The mesh axis, or a tuple of them.

    Returns:
        The same values, typed as varying over those axes.
    """
    axes = (axis_name,) if isinstance(axis_name, str) else axis_name
    return jax.tree.map(lambda leaf: _vary(leaf, axes), tree)


def _vary(leaf: Array, axes: Iterable[Hashable]) -> Array:
    missing = tuple(axis for axis in axes if axis not in jax.typeof(leaf).manual_axis_type.varying)
    return lax.pcast(leaf, missing, to="varying") if missing else leaf


def match_carry(step: Callable[[PyTree], PyTree], carry: PyTree) -> PyTree:
    """Return `carry`, varying over each mesh axis that repeating `step` makes it vary over."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    # Nothing to do outside `shard_map`, or with `check_vma=False`, which is detected by the shard
    # index not being typed as varying.
    if not axes or not jax.typeof(lax.axis_index(axes)).manual_axis_type.varying:
        return carry
    leaves, structure = jax.tree.flatten(carry)
    while True:
        after = jax.make_jaxpr(step)(jax.tree.unflatten(structure, leaves)).out_avals
        wanted = [aval.manual_axis_type.varying for aval in after]  # type: ignore[attr-defined]
        matched = [_vary(*pair) for pair in zip(leaves, wanted, strict=True)]
        if all(new is old for new, old in zip(matched, leaves, strict=True)):
            return jax.tree.unflatten(structure, leaves)
        leaves = matched


def scan(
    body: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]],
    carry: PyTree,
    inputs: PyTree,
    *,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[PyTree, PyTree]:
    """`lax.scan` that also works under `shard_map`, where `body` may make the carry varying.

    Args:
        body: Maps `(carry, input)` to `(carry, output)`.
        carry: The initial carry.
        inputs: With leaves `[length, ...]`, or None.
        length: The number of iterations, needed only without `inputs`.
        reverse: Whether to run from the last input to the first.
        unroll: The iterations to unroll, or True for all.

    Returns:
        `(carry, outputs)`: the final carry, and leaves `[length, ...]`.
    """
    carry = match_carry(lambda c: body(c, jax.tree.map(lambda x: x[0], inputs))[0], carry)
    return lax.scan(body, carry, inputs, length, reverse=reverse, unroll=unroll)
