"""What a `TrajectoryBuffer` makes of the steps that follow a sampled start."""

import abc
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from pulsatrix_jax.core import checks, trees
from pulsatrix_jax.core.nodes import Polymorphic
from pulsatrix_jax.core.transition import Transition
from pulsatrix_jax.core.types import PyTree

Reader = Callable[[Array], Transition]


class View(Polymorphic, abc.ABC):
    """A rule by which a `TrajectoryBuffer` turns up to `span` consecutive steps into one item.

    A subclass defines `span` and `build`, and may override `check`.
    """

    @property
    @abc.abstractmethod
    def span(self) -> int:
        """The most steps that one item covers."""

    @abc.abstractmethod
    def build(self, read: Reader, count: Array) -> PyTree:
        """Subclass hook: make a batch from the steps that follow each sampled start.

        Args:
            read: Maps int32 offsets `[batch]`, `[batch, k]` or `[1, k]` to the steps that many
                after each start: a `Transition` with leaves `[batch, ...]` or `[batch, k, ...]`.
            count: int32 `[batch]`, from 1 to `span`: how many steps are valid. They run from the
                start to an episode end, a gap or the newest step.

        Returns:
            Any pytree with leaves `[batch, ...]`.
        """

    def check(self) -> None:
        """Subclass hook: raise `ValueError` if a concrete field is out of range."""

    def path(self, count: Array) -> tuple[Array, Array]:
        """List the offsets of the whole span, for `build` to read.

        Args:
            count: As `build` gets it, `[batch]`.

        Returns:
            `(offsets, mask)`: int32 `[1, span]`, and bools `[batch, span]` for the valid steps.
        """
        offsets = jnp.arange(self.span, dtype=jnp.int32)[None]
        return offsets, offsets < count[:, None]


class NStepBatch(Transition):
    """Transitions over `k` steps, whose target is `reward + discount * value(next_observation)`.

    `reward` is the discounted sum. `next_observation` and the flags are the last step's;
    `observation`, `action` and `extras` are the first's.

    Attributes:
        discount: `gamma**k`, or 0 if terminated, `[batch]`.
    """

    discount: Array = struct.field(kw_only=True)


class NStep(View):
    """N-step transitions, sampled as an `NStepBatch`.

    Args:
        n: The most steps that are joined. An episode end, a gap or the newest step leaves fewer.
        gamma: The discount factor: a scalar in [0, 1].
    """

    n: int = struct.field(pytree_node=False)
    gamma: ArrayLike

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
    """An `NStepBatch` with its intermediate observations.

    From `next_observation` on, the discounts are 0 and the last step's observation repeats.

    Attributes:
        path_observations: With leaves `[batch, n - 1, ...]`. Entry `i` is `i + 1` steps on.
        path_discounts: `gamma**(i + 1)` for entry `i`, `[batch, n - 1]`.
    """

    path_observations: PyTree = struct.field(kw_only=True)
    path_discounts: Array = struct.field(kw_only=True)


class NStepPath(NStep):
    """`NStep` with the intermediate observations, sampled as an `NStepPathBatch`.

    It serves targets with a term at every step, such as SAC's entropy bonus.
    """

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
    """Sequences of steps, padded to one length.

    Attributes:
        steps: With leaves `[batch, length, ...]`, which are 0 where `mask` is false.
        mask: Bools `[batch, length]`, false on padding.
    """

    steps: Transition
    mask: Array


class Window(View):
    """Sequences of consecutive steps of one episode, sampled as a `WindowBatch`.

    Args:
        length: The most steps in a sequence.
    """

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
