"""Jitted calls from a Python loop, whose first argument is large and does not change."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from pulsatrix_jax.core.tuning.switches import workaround
from pulsatrix_jax.core.types import PyTree


@workaround(plain=lambda function, fixed: functools.partial(jax.jit(function), fixed))
def bound_jit(function: Callable[..., Any], fixed: PyTree) -> Callable[..., Any]:
    """`jit(function)` with its first argument given, which is then not flattened on each call."""
    leaves, structure = jax.tree.flatten(fixed)
    leaves = [x if isinstance(x, jax.Array) else jax.device_put(x) for x in leaves]
    return functools.partial(_on_leaves(function, structure), leaves)


@functools.lru_cache(maxsize=64)
def _on_leaves(function: Callable[..., Any], structure: Any) -> Callable[..., Any]:
    return jax.jit(lambda leaves, *rest: function(structure.unflatten(leaves), *rest))
