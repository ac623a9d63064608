"""How a state in a checkpoint of format 1 becomes one of today."""

import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pulsatrix_jax.buffers.trajectory import TrajectoryBuffer
from pulsatrix_jax.core.stored import path_name, placed
from pulsatrix_jax.core.types import PyTree

# The arrays that format 2 added, by the number that they are filled with.
_ADDED = {
    0: re.compile(
        r".*\.(residuals\.[012]|reward_residual|gaps|timed_out"
        r"|(actions\.centre|last_measures|measures|physics\.(inner\.)*state)(\..*)?)"
    ),
    1: re.compile(r".*\.actions\.radius(\..*)?"),
}


def filler(version: int, name: str) -> int | None:
    """The value of an array that a checkpoint of this format may lack, or None if it may not."""
    return next((x for x, names in _ADDED.items() if version == 1 and names.fullmatch(name)), None)


def as_stored(
    version: int, like: PyTree, settings: dict[str, Any]
) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
    """Give `like` as this format has it, and the function that turns such a state into `like`.

    In format 1, an agent's buffer held a `FrameStack`'s whole stacks.
    """

    def has_whole_stacks(path: Any, node: PyTree) -> bool:
        setting = f"state.{path_name(path)}.frame_stack"
        return (
            version == 1
            and _is_buffer(node)
            and node.frame_stack
            and settings.get(setting, 1) is None
        )

    def earlier(path: Any, node: PyTree) -> PyTree:
        if not has_whole_stacks(path, node):
            return node
        return jax.eval_shape(_for_each(_with_whole_stacks, node), node)

    def later(path: Any, node: PyTree, loaded: PyTree) -> PyTree:
        if not has_whole_stacks(path, node):
            return loaded
        convert = functools.partial(_with_single_frames, node.frame_stack, node.padding)
        converted = jax.jit(_for_each(convert, node))(loaded)
        return jax.tree.map(lambda x, like: jax.device_put(x, placed(like)), converted, node)

    return (
        jax.tree.map_with_path(earlier, like, is_leaf=_is_buffer),
        lambda state: jax.tree.map_with_path(later, like, state, is_leaf=_is_buffer),
    )


def _is_buffer(node: PyTree) -> bool:
    return isinstance(node, TrajectoryBuffer)


def _for_each(function: Callable[..., Any], buffers: TrajectoryBuffer) -> Callable[..., Any]:
    """Map a function over the seeds and shards."""
    for _ in buffers.key.shape:
        function = jax.vmap(function)
    return function


def _empty(
    buffer: TrajectoryBuffer, change: Callable[[Any], Any], **stacking: Any
) -> TrajectoryBuffer:
    """A buffer like this one, with each shape of its observations changed."""
    example = buffer.fields.example()
    seen = jax.tree.map(lambda x: x.update(shape=change(x.shape)), example.observation)
    example = example.replace(observation=seen, next_observation=seen)
    empty = TrajectoryBuffer.like(
        example, buffer.capacity, buffer.num_envs, buffer.view, **stacking
    )
    return empty.replace(key=buffer.key, view=buffer.view)


def _with_whole_stacks(buffer: TrajectoryBuffer) -> TrajectoryBuffer:
    return _empty(buffer, lambda shape: (buffer.frame_stack, *shape))


def _with_single_frames(num_frames: int, padding: str, old: TrajectoryBuffer) -> TrajectoryBuffer:
    """Keep each step's newest frame. A full buffer's oldest stacks also supply its history."""
    ages = jnp.arange(old.capacity - 1, -1, -1, dtype=jnp.int32).reshape(-1, old.num_envs)
    steps, past = old.read(ages), num_frames - 1
    history = jax.tree.map(lambda x: jnp.zeros((past, *x.shape[1:]), x.dtype), steps).replace(
        observation=jax.tree.map(lambda x: x[0].swapaxes(0, 1)[:-1], steps.observation),
        next_observation=jax.tree.map(lambda x: x[0].swapaxes(0, 1)[1:], steps.observation),
    )
    newest = jax.tree.map(lambda x: x[:, :, -1], (steps.observation, steps.next_observation))
    steps = steps.replace(observation=newest[0], next_observation=newest[1])
    kept = jnp.concatenate([jnp.full(past, old.size == old.capacity), ages[:, 0] < old.size])
    new = _empty(old, lambda shape: shape[1:], frame_stack=num_frames, padding=padding)
    return new.add(jax.tree.map(lambda *parts: jnp.concatenate(parts), history, steps), kept)
