"""Cheap random numbers for hot loops. Their plain equivalents give others of the same law."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from pulsatrix_jax.core.checks import check_sizes
from pulsatrix_jax.core.keys import THREEFRY, check_key, key_words
from pulsatrix_jax.core.loops import scan
from pulsatrix_jax.core.tuning.fusion import materialize
from pulsatrix_jax.core.tuning.switches import workaround
from pulsatrix_jax.core.types import Scalar, Shape

_PHILOX = "philox4x32"
_GOLDEN_RATIO = np.uint32(0x9E3779B9)


@workaround(plain=check_key)
def fast_key(key: Array) -> Array:
    """Reinterpret a threefry key as a Philox key, which is faster to sample from.

    On CPU every threefry call is a loop of its own, while Philox fuses with its neighbours.

    Args:
        key: A random key, or a batch of them.

    Returns:
        A Philox key with the same bits. Other kinds of key pass through, and so do all keys where
        jax is older than 0.12.2 and has several devices.
    """
    key = check_key(key)
    if jax.random.key_impl(key) != THREEFRY or _lacks_mulhi():
        return key
    return jax.random.wrap_key_data(jax.random.key_data(key), impl=_PHILOX)


@workaround(plain=jax.random.split)
def fast_split(key: Array, shape: int | Shape = 2) -> Array:
    """`jax.random.split` at a fraction of its cost to run and to compile.

    Threefry and Philox give independent streams for any two keys that differ, so a new key only
    has to be distinct: it is a one-to-one hash of its parent's 64 bits and its index. Other kinds
    of key go to `jax.random.split`.

    Args:
        key: One random key.
        shape: The number of new keys, or their shape.

    Returns:
        Keys of that shape, of the same kind as `key`.
    """
    words, impl = key_words(key), jax.random.key_impl(key)
    if impl not in (THREEFRY, _PHILOX):
        return jax.random.split(jax.random.wrap_key_data(words, impl=impl), shape)
    sizes = check_sizes("shape", shape, low=0)
    numbers = lax.iota(jnp.uint32, math.prod(sizes)).reshape(sizes)
    return jax.random.wrap_key_data(jnp.stack(_children(words, numbers), -1), impl=impl)


@functools.partial(jax.jit, inline=True)
def _children(words: Array, numbers: Array) -> tuple[Array, Array]:
    # Three Feistel rounds. The number enters after the first, which sets neighbouring seeds apart.
    left = words[0] ^ _scramble(words[1] + _GOLDEN_RATIO)
    right = words[1] + _scramble(left) + numbers
    return left ^ _scramble(right), right


def _scramble(x: Array) -> Array:
    """MurmurHash3's finaliser: each bit of the input flips each of the output half the time."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = lax.mul(
            lax.bitwise_xor(x, lax.shift_right_logical(x, np.uint32(shift))), np.uint32(factor)
        )
    return lax.bitwise_xor(x, lax.shift_right_logical(x, np.uint32(16)))


@workaround(plain=lambda sampler, key, shape, dtype: sampler(key, shape, dtype))
def fast_sample(sampler: Callable[..., Array], key: Array, shape: Shape, dtype: DTypeLike) -> Array:
    """Call a sampler of `jax.random`, once. With a short last axis, it would not vectorise."""
    return materialize(sampler(fast_key(key), (math.prod(shape),), dtype)).reshape(shape)


def _plain_uniforms(key: Array, count: int, low: Scalar, high: Scalar) -> list[Array]:
    return list(jax.random.uniform(key, (count,), float, low, high))


@workaround(plain=_plain_uniforms)
def few_uniforms(key: Array, count: int, low: Scalar, high: Scalar) -> list[Array]:
    """Draw a few numbers, such as a start state, by scrambling the key as `fast_split` does.

    A rollout draws a start for every step. By Philox, that would be a third of CartPole's time.
    """
    words = key_words(key)
    if len(words) != 2:
        words = jax.random.bits(key, (2,), jnp.uint32)
    # One scrambling leaves the bits of consecutive numbers related, so these lie far apart.
    numbers = np.arange(count, dtype=np.uint32) * _GOLDEN_RATIO
    bits = (_children(words, number)[0] >> 8 for number in numbers)
    return [low + (high - low) * 2.0**-24 * x.astype(float) for x in bits]


def random_indices(key: Array, count: int, bound: Array) -> Array:
    """Draw `count` int32 indices below `bound`, or zeros if it is 0.

    Each scales 64 random bits. With 32, some slots of a billion would be 25% likelier than others.
    """
    words = jax.random.bits(fast_key(key), (2, count), jnp.uint32)
    bound = jnp.broadcast_to(bound.astype(jnp.uint32), (count,))
    fraction = words[0] * bound
    carry = fraction + _high_word(words[1], bound) < fraction
    return (_high_word(words[0], bound) + carry.astype(jnp.uint32)).astype(jnp.int32)


def _sorted_permutations(key: Array, count: int, length: int) -> Array:
    return jax.random.permutation(
        key, lax.broadcasted_iota(jnp.uint32, (count, length), 1), 1, True
    )


@workaround(plain=_sorted_permutations)
def random_permutations(key: Array, count: int, length: int) -> Array:
    """Draw `count` orders of `range(length)` by the swap-or-not shuffle (Hoang et al. 2012).

    In each round, a coin decides whether two places that add up to a random pivot are swapped.
    That is a few operations per element, where a sort takes ten times as long.
    """
    # Two elements stay linked with a chance of 2**-rounds.
    rounds, size = length.bit_length() + 12, np.uint32(length)
    pivots, salts = jax.random.bits(fast_key(key), (2, rounds, count, 1), jnp.uint32)

    def swap(places: Array, draws: tuple[Array, Array]) -> tuple[Array, None]:
        pivot, salt = draws
        partners = pivot - places + jnp.where(pivot < places, size, 0)
        heads = _scramble(jnp.maximum(places, partners) + salt) >= np.uint32(2**31)
        return jnp.where(heads, partners, places), None

    def shuffle(pivots: Array, salts: Array, unroll: bool = False) -> Array:
        places = lax.broadcasted_iota(jnp.uint32, (count, length), 1)
        return scan(swap, places, (pivots, salts), unroll=unroll)[0]

    unrolled = functools.partial(shuffle, unroll=True)
    return lax.platform_dependent(_high_word(pivots, size), salts, cpu=shuffle, default=unrolled)


def _high_word(a: Array, b: Any) -> Array:
    """`a * b >> 32` for uint32, from 16-bit halves; see `_lacks_mulhi`."""
    (a1, a0), (b1, b0) = ((x >> 16, x & 0xFFFF) for x in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (middle >> 16) + (a0 * b1 + (middle & 0xFFFF) >> 16)


def _lacks_mulhi() -> bool:
    """Older jax cannot compile `lax.mulhi`, and so Philox, into a program for several devices."""
    return jax.__version_info__ < (0, 12, 2) and jax.device_count() > 1
