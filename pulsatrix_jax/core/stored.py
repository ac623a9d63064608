"""What a checkpoint holds of a state: named arrays, whatever their layout in memory.

A state is a list of blocks. Most are one leaf under its own path. A type whose leaves depend on the
platform or on packing has a method `stored_blocks(name)`, which yields blocks for all its leaves in
order. One with `stored_settings()` gives the static values that a checkpoint must match.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.sharding import NamedSharding, PartitionSpec

from pulsatrix_jax.core.types import PyTree

NUMBERS = (bool, int, float, complex)


@dataclasses.dataclass(frozen=True)
class Codec:
    """Converts between leaves in memory and stored arrays. This one changes nothing."""

    def to_stored(self, leaves: Sequence[Array]) -> Sequence[Array]:
        return leaves

    def to_leaves(self, stored: Sequence[Array]) -> Sequence[Array]:
        return stored


@dataclasses.dataclass(frozen=True)
class Block:
    """Consecutive leaves of a state, and the names of the arrays that stand for them."""

    names: list[str]
    leaves: Sequence[Any]
    codec: Codec = Codec()
    num_shared_axes: int = 0
    """The leading axes that the leaves and the stored arrays have in common."""

    @functools.cached_property
    def stored(self) -> list[Any]:
        """The shape, dtype and sharding of each stored array; a plain leaf stands for itself."""
        if self.codec == Codec():
            return list(self.leaves)
        sharding = placed(self.leaves[0])
        if isinstance(sharding, NamedSharding):
            sharding = sharding.update(spec=PartitionSpec(*sharding.spec[: self.num_shared_axes]))
        bare = [ShapeDtypeStruct(x.shape, x.dtype) for x in self.leaves]
        arrays = jax.eval_shape(self.codec.to_stored, bare)
        return [ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in arrays]

    @property
    def nbytes(self) -> int:
        return sum(math.prod(np.shape(x)) * dtype_of(x).itemsize for x in self.leaves)

    @property
    def cut_axis(self) -> int | None:
        """The longest axis along which the block can be copied in pieces, each on its device."""
        first = self.leaves[0]
        if not isinstance(first, Array):
            return None
        local = first.sharding.shard_shape(first.shape)
        axes = [axis for axis in range(self.num_shared_axes) if local[axis] == first.shape[axis]]
        return max(axes, key=lambda axis: first.shape[axis], default=None)


def placed(leaf: Any) -> Any:
    """The sharding that a leaf is tied to, or None if JAX is free to move it."""
    if isinstance(leaf, Array):
        return leaf.sharding if leaf.committed else None
    return getattr(leaf, "sharding", None)


def dtype_of(leaf: Any) -> Any:
    """The dtype in which a leaf is stored. Python's numbers keep their 64 bits."""
    return np.asarray(leaf).dtype if type(leaf) in NUMBERS else leaf.dtype


def blocks_of(state: PyTree) -> list[Block]:
    """The blocks of a state, whose leaves together are the state's, in order."""
    blocks = list(_blocks("state", state))
    seen = set()
    for name in (name for block in blocks for name in block.names):
        if name in seen:
            raise ValueError(f"{name}: two arrays have this path; rename a key that has a dot")
        seen.add(name)
    return blocks


def settings_of(state: PyTree, name: str = "state") -> dict[str, Any]:
    """The plain static fields in a state, which give its arrays their meaning."""
    if hasattr(state, "stored_blocks"):
        return {}  # Its static fields describe its layout in memory.
    own = state.stored_settings() if hasattr(state, "stored_settings") else static_fields(state)
    settings = {f"{name}.{key}": value for key, value in own.items()}
    for child_name, child in _children(name, state) or ():
        settings |= settings_of(child, child_name)
    return settings


def static_fields(node: PyTree) -> dict[str, Any]:
    """The static fields of a dataclass that hold a number, a text or None."""
    fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
    static = {
        f.name: getattr(node, f.name) for f in fields if not f.metadata.get("pytree_node", True)
    }
    # NaN would differ from itself.
    return {k: x for k, x in static.items() if isinstance(x, int | float | str | None) and x == x}


def _blocks(name: str, node: PyTree) -> Iterator[Block]:
    if hasattr(node, "stored_blocks"):
        yield from node.stored_blocks(name)
    elif (children := _children(name, node)) is not None:
        for child in children:
            yield from _blocks(*child)
    else:
        _check_leaf(name, node)
        yield Block([name], [node], num_shared_axes=len(np.shape(node)))


def _children(name: str, node: PyTree) -> list[tuple[str, PyTree]] | None:
    """The named children of a node, or None for a leaf."""
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    if children and not children[0][0]:
        return None
    return [(f"{name}.{path_name(path)}", child) for path, child in children]


def path_name(path: Any) -> str:
    """A path in a pytree, with dots between its keys."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _check_leaf(name: str, leaf: Any) -> None:
    is_numpy = isinstance(leaf, np.ndarray | np.generic) or type(leaf) in NUMBERS
    if is_numpy and not dtype_of(leaf).isnative:
        raise ValueError(f"{name}: expected this machine's byte order, got {leaf.dtype}")
    if is_numpy and (jnp.issubdtype(dtype_of(leaf), jnp.number) or dtype_of(leaf) == np.bool_):
        return
    if not isinstance(leaf, Array | ShapeDtypeStruct):
        raise ValueError(f"{name}: expected an array or a number, got {leaf!r:.80}")
