"""Names for types that recur across the package."""

from typing import Any, TypeAlias

from jax import Array

PyTree: TypeAlias = Any
"""Arrays in any nesting of dicts, tuples and dataclasses, or one array."""
Shape: TypeAlias = tuple[int, ...]
Scalar: TypeAlias = float | Array
"""One number, which may be traced."""
Metrics: TypeAlias = dict[str, Array]
"""Named scalars, such as an update's losses."""
