"""What a `TrajectoryBuffer` makes of the steps that follow a sampled start."""

import abc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from pulsatrix_jax.core import checks, trees
from pulsatrix_jax.core.transition import Transition
from pulsatrix_jax.core.types import PyTree

Reader = Callable[[Array], Transition]


class View(struct.PyTreeNode, abc.ABC):
    """A rule that turns up to `span` consecutive steps into one sampled item."""

    @property
    @abc.abstractmethod
    def span(self) -> int:
        """The most steps that one item covers."""

    @abc.abstractmethod
    def build(self, read: Reader, real: Array) -> PyTree:
        """Make a batch. `read(offsets)` gives the steps that many after each start.

        `real` is `[batch, span]`: true from the start up to an episode end or the newest step.
        """

    def check(self) -> None:
        """Raise `ValueError` if a concrete field is out of range."""


class NStepBatch(Transition):
    """Transitions over `k` steps, whose target is `reward + discount * value(next_observation)`.

    `discount` is `gamma**k`, or 0 if terminated. The flags are the last step's, and `extras` the
    first's.
    """

    discount: Any = struct.field(kw_only=True)


class NStep(View):
    """Join up to `n` steps into one transition, with their rewards discounted by `gamma`."""

    n: int = struct.field(pytree_node=False)
    gamma: Any

    def __post_init__(self) -> None:
        checks.normalize_sizes(self, "n")

    @property
    def span(self) -> int:
        return self.n

    def check(self) -> None:
        checks.check_shape("gamma", self.gamma, ())
        checks.check_fraction(gamma=self.gamma)

    def build(self, read: Reader, real: Array) -> NStepBatch:
        count = real.sum(1, dtype=jnp.int32)
        first, last = read(jnp.zeros_like(count)), read(count - 1)
        rewards = read(_offsets(real)).reward
        dtype = jnp.float64 if rewards.dtype == jnp.float64 else jnp.float32
        powers = jnp.asarray(self.gamma, dtype) ** jnp.arange(self.n + 1, dtype=dtype)
        weights = powers[:-1].reshape(1, self.n, *[1] * (rewards.ndim - 2))
        discounted = weights * rewards.astype(dtype)
        return NStepBatch(
            observation=first.observation,
            action=first.action,
            reward=trees.where(real, discounted, jnp.zeros_like(discounted)).sum(1),
            next_observation=last.next_observation,
            terminated=last.terminated,
            truncated=last.truncated,
            extras=first.extras,
            discount=jnp.where(last.terminated, 0, powers[count]),
        )


class WindowBatch(struct.PyTreeNode):
    """Sequences: `steps` has leaves `[batch, length, ...]`, which are 0 where `mask` is false."""

    steps: Transition
    mask: Array


class Window(View):
    """Up to `length` consecutive steps of one episode."""

    length: int = struct.field(pytree_node=False)

    def __post_init__(self) -> None:
        checks.normalize_sizes(self, "length")

    @property
    def span(self) -> int:
        return self.length

    def build(self, read: Reader, real: Array) -> WindowBatch:
        steps = read(_offsets(real))
        return WindowBatch(trees.where(real, steps, jax.tree.map(jnp.zeros_like, steps)), real)


def _offsets(real: Array) -> Array:
    return jnp.broadcast_to(jnp.arange(real.shape[1], dtype=jnp.int32), real.shape)
