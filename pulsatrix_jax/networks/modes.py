"""What differs while a network learns: a flag, and statistics that move."""

import inspect
from typing import Any

import flax.linen as nn
import jax
from jax import Array

from pulsatrix_jax.core.types import PyTree

# The usual names of the flag, and whether each is true in training.
_FLAGS = {"train": True, "training": True, "is_training": True, "deterministic": False}


def mode_arguments(network: nn.Module, train: bool) -> dict[str, Any]:
    """The keyword by which a network learns its mode, if it has one."""
    parameters = inspect.signature(network.__call__).parameters
    return {name: train == sense for name, sense in _FLAGS.items() if name in parameters}


class Statistics(dict[str, Any]):
    """A collection of a network's variables that is not learned, such as BatchNorm's averages.

    In place of a gradient, `jax.grad` gives it the change that a training call made, negated, and
    `optimizer_step` applies that as it is. So a loss need not return the statistics.
    """


jax.tree_util.register_pytree_with_keys(
    Statistics,
    lambda x: ([(jax.tree_util.DictKey(key), x[key]) for key in sorted(x)], tuple(sorted(x))),
    lambda keys, values: Statistics(zip(keys, values, strict=True)),
)


def is_statistics(node: object) -> bool:
    """An `is_leaf` that stops at `Statistics`."""
    return isinstance(node, Statistics)


@jax.custom_vjp
def with_changes(outputs: Array, statistics: PyTree, decrease: PyTree) -> Array:
    """Return `outputs`, and make `decrease` the gradient of `statistics`."""
    return outputs


with_changes.defvjp(
    lambda outputs, statistics, decrease: (outputs, decrease),
    lambda decrease, cotangent: (cotangent, decrease, None),
)
