"""Replay that knows which step follows which, for n-step targets, sequences and frame stacks."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from pulsatrix_jax.buffers.base import RingBuffer, blank_unless
from pulsatrix_jax.buffers.fields import Fields
from pulsatrix_jax.buffers.ring import Cursor, Ring
from pulsatrix_jax.buffers.views import View
from pulsatrix_jax.core import checks, trees
from pulsatrix_jax.core.keys import key_from_seed
from pulsatrix_jax.core.transition import Transition
from pulsatrix_jax.core.trees import following
from pulsatrix_jax.core.tuning.fusion import materialize
from pulsatrix_jax.core.types import PyTree, Shape


class TrajectoryBuffer(RingBuffer):
    """Replay of one stream of transitions per environment. Build one with `like`.

    Every stored step can start a sample. `add` takes leaves `[num_envs, ...]` with one bool as its
    mask, or `[T, num_envs, ...]` with a mask `[T]`. Steps lie in one ring, a whole time step after
    another, so the step that follows the one of age `a` has age `a - num_envs`.

    Attributes:
        view: Turns consecutive steps into a sampled item.
        num_envs: The number of streams.
        frame_stack: The frames in a sampled observation, or None.
        padding: What fills a stack before an episode's start: "reset" or "zero".
        gaps: For each time step in the ring, whether the next one stored does not continue it.
    """

    view: View
    num_envs: int = struct.field(pytree_node=False)
    frame_stack: int | None = struct.field(pytree_node=False)
    padding: str = struct.field(pytree_node=False)
    gaps: Array

    @classmethod
    def like(
        cls,
        example: Transition,
        capacity: int,
        num_envs: int,
        view: View,
        seed: ArrayLike = 42,
        *,
        frame_stack: int | None = None,
        padding: str = "reset",
    ) -> Self:
        """Make an empty buffer.

        Args:
            example: One transition of one environment, which gives the shapes and dtypes.
            capacity: The most transitions that are kept, in all: a multiple of `num_envs`.
            num_envs: The number of environments.
            view: What a sample is, such as `NStep(n, gamma)` or `Window(length)`.
            seed: Seeds the key that `sample` uses; see `key_from_seed`.
            frame_stack: If `k`, `example` and `add` hold single frames, and a sampled observation
                is the last `k`, oldest first, on a new leading axis.
            padding: Before an episode's start, "reset" repeats its first frame and "zero" gives 0.

        Returns:
            The buffer.
        """
        capacity = checks.check_size("capacity", capacity)
        num_envs = checks.check_size("num_envs", num_envs)
        if capacity % num_envs:
            raise ValueError(
                f"capacity: expected a multiple of num_envs, {num_envs:,}, got {capacity:,}"
            )
        if not isinstance(view, View):
            raise ValueError(f"view: expected a View, such as NStep(n, gamma), got {view!r}")
        view.check()
        if view.span > capacity // num_envs:
            raise ValueError(
                f"view: expected at most the {capacity // num_envs:,} steps that each environment "
                f"keeps, got {view.span:,}"
            )
        if frame_stack is not None:
            frame_stack = checks.check_size("frame_stack", frame_stack)
        slots = checks.check_size(
            "capacity with history", capacity + _history(frame_stack, num_envs)
        )
        return cls(
            key=key_from_seed(seed),
            ring=Ring.empty(_fields_of(example), slots, num_envs),
            # A copy, so that donating the buffer to `jit` does not delete the caller's gamma.
            view=jax.tree.map(lambda leaf: jnp.array(leaf, float), checks.as_arrays("view", view)),
            num_envs=num_envs,
            frame_stack=frame_stack,
            padding=checks.match_name("padding", padding, ("reset", "zero")),
            gaps=jnp.zeros(slots // num_envs, bool),
        )

    @property
    def size(self) -> Array:
        size = self.ring.cursor.size
        if self.frame_stack is None:
            return size
        with checks.evaluate_if_concrete(size):
            return jnp.minimum(size, self.capacity)

    @property
    def capacity(self) -> int:
        return self.ring.cursor.capacity - _history(self.frame_stack, self.num_envs)

    def extend(self, steps: Transition) -> Self:
        stacks, count, width = steps.observation, np.size(steps.reward), self.num_envs
        if self.frame_stack:
            frames = jax.tree.map(lambda x: x[:, :, -1], (stacks, steps.next_observation))
            steps = steps.replace(observation=frames[0], next_observation=frames[1])
        new = self.add(steps)
        if not 0 < count < self.ring.cursor.capacity:
            return new
        # Read after the write: before it, jax 0.10 would copy the ring.
        ages, size = count - 1 - jnp.arange(width, dtype=jnp.int32), new.ring.cursor.size
        first, before = new.ring.read(ages), new.ring.read(jnp.minimum(ages + width, size - 1))
        joins = (size > count) & (
            before.done | _equal_rows(before.next_observation, first.observation)
        ).all()
        slot = new._time_steps.slots(jnp.uint32(count // width))
        new = new.replace(gaps=new.gaps.at[slot].max(~joins))
        if not self.frame_stack or count > self.capacity:
            return new
        given = jax.tree.map(lambda x: x[0], stacks)
        rebuilt = new._read_stacked(ages).observation
        ok = checks.require(
            "steps",
            "frame stacks that begin an episode or go on from the last rollout, since each frame "
            "is stored once; for others, use a buffer without frame_stack",
            lambda x: x,
            _equal_rows(rebuilt, trees.cast_like(given, rebuilt)),
        )
        marked = first.replace(reward=blank_unless(ok.all(), first.reward))
        return new.replace(ring=new.ring.overwrite(ages, marked))

    def with_settings_of(self, other: Self) -> Self:
        return self.replace(view=trees.cast_like(other.view, self.view))

    def mask_shape(self, leading: Shape) -> Shape:
        if len(leading) not in (1, 2) or leading[-1] != self.num_envs:
            raise ValueError(
                f"items: expected leading axes ({self.num_envs},) or (T, {self.num_envs}), one "
                f"column per environment, got {leading}"
            )
        return leading[:-1]

    @property
    def _time_steps(self) -> Cursor:
        """The ring's cursor, counting whole time steps."""
        cursor, width = self.ring.cursor, self.num_envs
        return Cursor(cursor.head // width, cursor.size // width, len(self.gaps))

    def write(self, values: list[Array], mask: Array | None) -> Self:
        kept = None if mask is None else mask[:: self.num_envs]
        _, slots = self._time_steps.claim(len(values[0]) // self.num_envs, kept)
        if kept is None:
            gaps = self.gaps.at[slots].set(False, mode="drop")
        else:
            gaps = self.gaps.at[self._time_steps.slots(jnp.uint32(0))].max(~kept[0])
            gaps = gaps.at[slots].set(following(~kept), mode="drop")
        return super().write(values, mask).replace(gaps=gaps)

    def _breaks(self, ages: Array) -> Array:
        """Whether the step that is stored after each of these is not its successor."""
        slots = self._time_steps.slots(ages.astype(jnp.uint32) // self.num_envs)
        return self.ring.read(ages).done | self.gaps.at[slots].get(mode="promise_in_bounds")

    def details(self) -> list[str]:
        stack = [f"stacks of {self.frame_stack}"] if self.frame_stack else []
        return [f"{self.num_envs} envs", f"{type(self.view).__name__} of {self.view.span}", *stack]

    def batch_at(self, ages: Array) -> PyTree:
        ages = materialize(ages)  # Computed once, not again in each read below.

        def later(offsets: Array) -> Array:
            return ages.reshape(-1, *[1] * (offsets.ndim - 1)) - offsets * self.num_envs

        count = jnp.ones_like(ages)
        if self.view.span > 1:  # An item ends at its span anyway, so the last step goes unchecked.
            path = later(jnp.arange(self.view.span - 1, dtype=jnp.int32)[None])
            ends = self._breaks(jnp.maximum(path, 0)) | (path < self.num_envs)
            count = materialize(_first(ends) + 1)
        batch = self.view.build(
            lambda offsets: self._read_stacked(jnp.maximum(later(offsets), 0)), count
        )
        return blank_unless(self.size > 0, batch)

    def _read_stacked(self, ages: Array) -> Transition:
        """Return steps as the agent saw them: with their frames stacked, if frames are."""
        steps = self.ring.read(ages)
        if self.frame_stack is None:
            return steps
        count, axis = self.frame_stack, ages.ndim
        back = jnp.arange(count, dtype=jnp.int32).reshape((1,) * axis + (count,))
        earlier = ages[..., None] + back * self.num_envs
        # A stack reaches back only as far as the latest episode end, gap or unwritten step.
        written = earlier < self.ring.cursor.size
        foreign = (self._breaks(jnp.where(written, earlier, 0)) | ~written) & (back > 0)
        depth = materialize(_first(foreign))[..., None]
        back = jnp.flip(back, -1)
        frames = self.ring.read(ages[..., None] + jnp.minimum(back, depth - 1) * self.num_envs)
        frames = frames.observation
        if self.padding == "zero":
            frames = trees.where(back < depth, frames, jax.tree.map(jnp.zeros_like, frames))

        def shift(stack: Array, newest: Array) -> Array:
            kept = jax.lax.slice_in_dim(stack, 1, None, axis=axis)
            return jnp.concatenate([kept, jnp.expand_dims(newest, axis)], axis)

        next_frames = jax.tree.map(shift, frames, steps.next_observation)
        return steps.replace(observation=frames, next_observation=next_frames)


def _history(frame_stack: int | None, num_envs: int) -> int:
    """Steps kept beyond capacity, and never sampled, to complete the oldest stacks."""
    return ((frame_stack or 1) - 1) * num_envs


def _equal_rows(one: PyTree, other: PyTree) -> Array:
    """Which rows are the same in every leaf, where NaN equals itself."""
    same = jax.tree.map(
        lambda a, b: ((a == b) | ((a != a) & (b != b))).reshape(len(a), -1).all(1), one, other
    )
    return jax.tree.reduce(jnp.logical_and, same)


def _first(flags: Array) -> Array:
    """The position of the first true flag on the last axis, or its length if there is none."""
    length = flags.shape[-1]
    positions = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), flags.shape)
    return jnp.where(flags, positions, length).min(-1)


def _fields_of(example: Transition) -> Fields:
    if not isinstance(example, Transition):
        raise ValueError(f"example: expected a Transition, got {type(example).__name__}")
    fields = Fields.of(example)
    shapes = fields.example()
    for name in ("terminated", "truncated"):
        flag = getattr(shapes, name)
        if flag.shape or flag.dtype != bool:
            raise ValueError(
                f"example.{name}: expected one bool, of one step of one environment, "
                f"got {flag.dtype}{list(flag.shape)}"
            )
    if shapes.observation != shapes.next_observation:
        raise ValueError(
            f"example.next_observation: expected {shapes.observation}, as for observation, "
            f"got {shapes.next_observation}"
        )
    return fields
