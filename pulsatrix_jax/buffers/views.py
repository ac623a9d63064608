"""What a `TrajectoryBuffer` makes of the steps that follow a sampled start."""

import abc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from pulsatrix_jax.core import checks, trees
from pulsatrix_jax.core.nodes import Polymorphic
from pulsatrix_jax.core.transition import Transition
from pulsatrix_jax.core.types import PyTree

Reader = Callable[[Array], Transition]


class View(Polymorphic, abc.ABC):
    """A rule that turns up to `span` consecutive steps into one sampled item."""

    @property
    @abc.abstractmethod
    def span(self) -> int:
        """The most steps that one item covers."""

    @abc.abstractmethod
    def build(self, read: Reader, count: Array) -> PyTree:
        """Make a batch. `read(offsets)` gives the steps that many after each start.

        `count` is how many are real: from the start to an episode end, a gap or the newest step.
        """

    def check(self) -> None:
        """Raise `ValueError` if a concrete field is out of range."""

    def path(self, count: Array) -> tuple[Array, Array]:
        """Every offset of the span, and a `[batch, span]` mask of the real ones."""
        offsets = jnp.arange(self.span, dtype=jnp.int32)[None]
        return offsets, offsets < count[:, None]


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

    def build(self, read: Reader, count: Array) -> NStepBatch:
        offsets, real = self.path(count)
        first, last = read(jnp.zeros_like(count)), read(count - 1)
        rewards = trees.widen(read(offsets).reward)
        powers = jnp.asarray(self.gamma, rewards.dtype) ** jnp.arange(
            self.n + 1, dtype=rewards.dtype
        )
        weights = powers[:-1].reshape(1, self.n, *[1] * (rewards.ndim - 2))
        discounted = weights * rewards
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


class NStepPathBatch(NStepBatch):
    """An `NStepBatch` with the observations on the way, as `[batch, n - 1, ...]`.

    Entry `i` of `path_observations` is `i + 1` steps on, and `path_discounts` has `gamma**(i + 1)`
    for it. From `next_observation` on, the discounts are 0 and the last observation repeats.
    """

    path_observations: PyTree = struct.field(kw_only=True)
    path_discounts: Array = struct.field(kw_only=True)


class NStepPath(NStep):
    """`NStep` for targets with a term at every step, as a soft target has an entropy."""

    def build(self, read: Reader, count: Array) -> NStepPathBatch:
        offsets, real = (x[:, 1:] for x in self.path(count))
        batch = super().build(read, count)
        dtype = batch.discount.dtype
        discounts = jnp.asarray(self.gamma, dtype) ** offsets.astype(dtype)
        return NStepPathBatch(
            **vars(batch),
            path_observations=read(jnp.minimum(offsets, count[:, None] - 1)).observation,
            path_discounts=jnp.where(real, discounts, 0),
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

    def build(self, read: Reader, count: Array) -> WindowBatch:
        offsets, real = self.path(count)
        steps = read(offsets)
        return WindowBatch(trees.where(real, steps, jax.tree.map(jnp.zeros_like, steps)), real)
