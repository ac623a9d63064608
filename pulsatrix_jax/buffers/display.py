"""The one-line `repr` of a buffer."""

from typing import Any

import jax
import numpy as np

from pulsatrix_jax.core import checks
from pulsatrix_jax.core.types import PyTree


def tree_nbytes(tree: PyTree) -> int:
    """The bytes in all arrays of a pytree, traced and abstract ones included."""
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree) if hasattr(x, "dtype"))


def describe(buffer: Any, size: Any, capacity: int, *details: str) -> str:
    """Show fill, details and memory. JAX also prints buffers whose leaves are placeholders."""
    fill = "?"
    if isinstance(size, jax.Array | np.ndarray | np.generic) and checks.is_concrete(size):
        fill = np.array2string(np.asarray(size), separator=", ", formatter={"int": "{:,}".format})
    parts = (f"{fill}/{capacity:,} items", *details, _format_bytes(buffer.nbytes))
    return f"{type(buffer).__name__}({'; '.join(parts)})"


def _format_bytes(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.4g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
