"""Names for types that recur across the package."""

from typing import Any, TypeAlias

PyTree: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
