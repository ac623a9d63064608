"""The sets that observations and actions come from."""

import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from pulsatrix_jax.core import checks
from pulsatrix_jax.core.keys import fast_key
from pulsatrix_jax.core.trees import widen
from pulsatrix_jax.core.types import Shape


class Discrete(struct.PyTreeNode):
    """The integers from 0 to `n - 1`."""

    n: int = struct.field(pytree_node=False)

    def __post_init__(self) -> None:
        checks.normalize_sizes(self, "n")

    @property
    def shape(self) -> Shape:
        """The shape of one element."""
        return ()

    @property
    def dtype(self) -> Any:
        """The dtype of one element."""
        return jnp.int32

    def sample(self, key: Array, batch_shape: Shape = ()) -> Array:
        """Draw uniformly."""
        return jax.random.randint(fast_key(key), batch_shape, 0, self.n, self.dtype)

    def contains(self, value: Any) -> Array:
        """Whether each number is in the space."""
        value = _comparable(value)
        return (value >= 0) & (value < self.n) & (value == jnp.floor(value))

    def check_actions(self, actions: Any, batch_shape: Shape) -> tuple[Any, Any]:
        """Return the actions as `batch_shape`, and which of them are valid."""
        actions = checks.check_shape("action", actions, batch_shape, (*batch_shape, 1))
        if actions.shape != batch_shape:
            actions = checks.keep_concrete(actions).reshape(batch_shape)
        return actions, checks.require_index("action", actions, self.n)

    def project(self, action: Array) -> Array:
        """Turn a valid action into an element of the space."""
        return action.astype(self.dtype)


class Box(struct.PyTreeNode):
    """Arrays of one shape, between bounds that broadcast to that shape."""

    low: Any
    high: Any
    shape: Shape = struct.field(pytree_node=False)
    dtype: Any = struct.field(pytree_node=False, default=jnp.float32)

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", checks.check_sizes("shape", self.shape))

    @classmethod
    def of(cls, *bounds: tuple[Any, Any]) -> "Box":
        """A float32 vector with one `(low, high)` pair per entry. Bounds may be traced."""
        xp: Any = np if checks.is_concrete(bounds) else jnp
        flat = xp.broadcast_arrays(*(bound for pair in bounds for bound in pair))
        low, high = (xp.stack(flat[side::2], -1).astype(np.float32) for side in (0, 1))
        return cls(low, high, (len(bounds),))

    @classmethod
    def symmetric(cls, *limits: Any) -> "Box":
        """A float32 vector whose entries lie within plus and minus these limits."""
        return cls.of(*((-limit, limit) for limit in limits))

    def sample(self, key: Array, batch_shape: Shape = ()) -> Array:
        """Draw uniformly between finite bounds, a half-normal from one, and a normal with none."""
        shape = (*batch_shape, *self.shape)
        uniform_key, normal_key = jax.random.split(fast_key(key))
        if not jnp.issubdtype(self.dtype, jnp.floating):
            whole = jnp.uint8 if self.dtype == jnp.bool_ else self.dtype
            return _whole_numbers(uniform_key, *self._bounds(shape, whole)).astype(self.dtype)
        low, high = self._bounds(shape, jnp.float32)
        # Gymnasium's tasks often give the largest float for no bound.
        has_low, has_high = (abs(bound) < np.finfo(np.float32).max for bound in (low, high))
        low, high = jnp.where(has_low, low, 0), jnp.where(has_high, high, 0)
        fraction = jax.random.uniform(uniform_key, shape, jnp.float32)
        normal = jax.random.normal(normal_key, shape, jnp.float32)
        uniform = ((1 - fraction) * low + fraction * high).clip(low, high)
        return jnp.select(
            [has_low & has_high, has_low, has_high],
            [uniform, low + abs(normal), high - abs(normal)],
            normal,
        ).astype(self.dtype)

    def contains(self, value: Any) -> Array:
        """Whether each array, over any leading axes, is in the space."""
        checks.leading_shape("value", value, self.shape)
        value = _comparable(value)
        low, high = self._bounds(value.shape, value.dtype)
        inside = (value >= low) & (value <= high)
        if not jnp.issubdtype(self.dtype, jnp.floating):
            inside &= value == jnp.floor(value)
        return inside.all(self._axes)

    def check_actions(self, actions: Any, batch_shape: Shape) -> tuple[Any, Any]:
        """Return the actions as an array, and which of them are valid."""
        actions = checks.check_shape("action", actions, (*batch_shape, *self.shape))
        finite = checks.require(
            "action", "finite values", lambda x: (abs(x) < math.inf).all(self._axes), actions
        )
        return actions, finite

    def project(self, action: Array) -> Array:
        """Turn a valid action into an element of the space, by clipping."""
        action = widen(action) if jnp.issubdtype(self.dtype, jnp.floating) else _comparable(action)
        return action.clip(*self._bounds(action.shape, action.dtype)).astype(self.dtype)

    def _bounds(self, shape: Shape, dtype: Any) -> tuple[Array, Array]:
        low, high = _fitted(self.low, dtype, "ceil"), _fitted(self.high, dtype, "floor")
        return jnp.broadcast_to(low, shape), jnp.broadcast_to(high, shape)

    @property
    def _axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.shape), 0))


def _fitted(bound: Any, dtype: Any, inwards: str) -> Array:
    """A bound in `dtype`. Among whole numbers, it is the nearest inside the space that fits."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    is_concrete = checks.is_concrete(bound)
    if not jnp.issubdtype(dtype, jnp.integer):
        return jnp.asarray(np.array(bound, float) if is_concrete else bound, dtype)
    if is_concrete:
        return jnp.asarray(whole_bound(bound, dtype, inwards))
    return getattr(jnp, inwards)(bound).astype(dtype)


def whole_bound(bound: Any, dtype: Any, inwards: str) -> np.ndarray:
    """Round a concrete bound by "ceil" or "floor", to a number that the integer `dtype` holds."""
    limits = jnp.iinfo(dtype)
    # In Python's integers, since a float cannot hold the limits of 64 bits.
    inside = np.clip(np.asarray(bound).astype(object), limits.min, limits.max)
    return np.array(np.frompyfunc(getattr(math, inwards), 1, 1)(inside), dtype)


def _whole_numbers(key: Array, low: Array, high: Array) -> Array:
    """Draw from `low` to `high`. In unsigned numbers, which wrap, no width of range overflows."""
    unsigned = jnp.uint64 if low.dtype.itemsize == 8 else jnp.uint32
    count = high.astype(unsigned) - low.astype(unsigned) + 1
    some = jax.random.randint(key, low.shape, jnp.zeros_like(count), count, unsigned)
    offsets = jnp.where(count == 0, jax.random.bits(key, low.shape, unsigned), some)
    return (low.astype(unsigned) + offsets).astype(low.dtype)


def _comparable(value: Any) -> Array:
    """`value` in a dtype that holds both it and any count."""
    value = checks.as_array("value", value)
    if jnp.issubdtype(value.dtype, jnp.floating):
        return widen(value)
    return jnp.asarray(value, jnp.int32 if value.dtype.itemsize < 4 else None)


Space: TypeAlias = Discrete | Box
