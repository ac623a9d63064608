"""Replay beside flashbax. A step adds a batch and samples one, from a full buffer."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import flashbax
import jax
import jax.numpy as jnp
import numpy as np

import pulsatrix_jax as pj
from benchmarks.timing import Row, Work


class Size(NamedTuple):
    capacity: int
    observation: tuple[int, ...]
    added: int
    batch: int

    def __str__(self) -> str:
        shape = "x".join(map(str, self.observation))
        return f"{self.capacity:,} items, obs {shape}, add {self.added}, sample {self.batch}"


def transitions(size: Size, *leading: int) -> pj.Transition:
    rng = np.random.default_rng(0)
    observation = rng.integers(0, 255, (*leading, *size.observation), np.uint8)
    if len(size.observation) == 1:
        observation = observation.astype(np.float32)
    steps = pj.Transition(
        observation=observation,
        action=rng.integers(0, 4, leading, np.int32),
        reward=rng.random(leading, np.float32),
        next_observation=observation + 1,
        terminated=rng.random(leading) < 0.01,
        truncated=rng.random(leading) < 0.01,
    )
    return jax.tree.map(jnp.asarray, steps)


def _uniform(size: Size) -> dict[str, Work]:
    buffer = pj.ReplayBuffer.like(transitions(size), size.capacity)
    peer = flashbax.make_item_buffer(size.capacity, 1, size.batch, add_batches=True)
    filling = transitions(size, size.capacity)
    buffer, peer_state = buffer.add(filling), peer.add(peer.init(transitions(size)), filling)
    np.testing.assert_array_equal(buffer.contents().reward, peer_state.experience.reward[0])

    def ours(buffer: Any, new: Any) -> Any:
        return buffer.add(new).sample(size.batch)

    def theirs(carry: Any, new: Any) -> Any:
        key, sample_key = jax.random.split(carry[0])
        state = peer.add(carry[1], new)
        return (key, state), peer.sample(state, sample_key).experience

    new = transitions(size, size.added)
    return {
        "ours": Work(ours, buffer, new),
        "flashbax": Work(theirs, (jax.random.key(0), peer_state), new),
    }


SMALL = Size(2**20, (4,), 1, 32)
LARGE = Size(1_000_003, (17,), 128, 256)
IMAGES = Size(10_000, (84, 84), 8, 32)
PER_SEED = Size(2**15, (4,), 16, 128)


def rows() -> Iterator[Row]:
    cases: list[tuple[Size, Any]] = [(SMALL, "scan"), (LARGE, "scan"), (IMAGES, "scan")]
    cases += [(PER_SEED, "vmap"), (PER_SEED, "jit"), (PER_SEED, "eager")]
    for size, interface in cases:
        yield Row(
            "uniform replay", str(size), interface, functools.partial(_uniform, size), seeds=8
        )
