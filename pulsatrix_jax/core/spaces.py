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
        value = jnp.asarray(value)
        return (value >= 0) & (value < self.n) & (value % 1 == 0)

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
        """Draw uniformly where both bounds are finite, and from a clipped Gaussian elsewhere."""
        shape = (*batch_shape, *self.shape)
        low, high = (jnp.broadcast_to(jnp.float32(b), shape) for b in (self.low, self.high))
        uniform_key, normal_key = jax.random.split(fast_key(key))
        if not jnp.issubdtype(self.dtype, jnp.floating):
            low, high = low.astype(jnp.int32), high.astype(jnp.int32)
            return jax.random.randint(uniform_key, shape, low, high + 1).astype(self.dtype)
        uniform = jax.random.uniform(uniform_key, shape, jnp.float32, low, high)
        normal = jax.random.normal(normal_key, shape, jnp.float32).clip(low, high)
        return jnp.where(jnp.isfinite(high - low), uniform, normal).astype(self.dtype)

    def contains(self, value: Any) -> Array:
        """Whether each array, over any leading axes, is in the space."""
        value = jnp.asarray(value)
        checks.leading_shape("value", value, self.shape)
        low, high = (jnp.broadcast_to(jnp.asarray(b), value.shape) for b in (self.low, self.high))
        return ((value >= low) & (value <= high)).all(self._axes)

    def check_actions(self, actions: Any, batch_shape: Shape) -> tuple[Any, Any]:
        """Return the actions as an array, and which of them are valid."""
        actions = checks.check_shape("action", actions, (*batch_shape, *self.shape))
        finite = checks.require(
            "action", "finite values", lambda x: (abs(x) < math.inf).all(self._axes), actions
        )
        return actions, finite

    def project(self, action: Array) -> Array:
        """Turn a valid action into an element of the space, by clipping."""
        return action.clip(jnp.asarray(self.low), jnp.asarray(self.high)).astype(self.dtype)

    @property
    def _axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.shape), 0))


Space: TypeAlias = Discrete | Box
