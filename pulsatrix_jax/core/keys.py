"""Random keys from seeds, and cheap random draws for hot loops."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pulsatrix_jax.core.checks import as_array, check_size, check_sizes, is_concrete
from pulsatrix_jax.core.fusion import materialize
from pulsatrix_jax.core.loops import scan
from pulsatrix_jax.core.types import Shape

_THREEFRY, _PHILOX = "threefry2x32", "philox4x32"
_GOLDEN_RATIO = np.uint32(0x9E3779B9)


def key_from_seed(seed: Any = 42) -> Array:
    """Return the threefry key whose words are the two LCG states that follow `seed`.

    The LCG is `s = 1664525 * s + 1013904223 mod 2**32`. The seed may be traced.

    >>> jax.random.key_data(key_from_seed(0)).tolist()
    [1013904223, 1196435762]
    """
    if _is_key(seed):
        raise ValueError("seed: expected a whole number, got a key")
    if is_concrete(seed):
        seed = np.uint32(check_size("seed", seed, low=0, high=2**32 - 1))
    elif seed.shape:
        raise ValueError(f"seed: expected one whole number, got {jax.typeof(seed)}")
    first = _next_lcg_state(jnp.asarray(seed).astype(jnp.uint32))
    return jax.random.wrap_key_data(jnp.stack([first, _next_lcg_state(first)]), impl=_THREEFRY)


def _next_lcg_state(state: Array) -> Array:
    return state * np.uint32(1664525) + np.uint32(1013904223)


def fast_key(key: Array) -> Array:
    """Read a threefry key as a Philox key; other kinds pass through.

    On CPU every threefry call is a loop of its own, while Philox fuses with its neighbours.
    """
    key = _checked(key)
    if jax.random.key_impl(key) != _THREEFRY or _lacks_mulhi():
        return key
    return jax.random.wrap_key_data(jax.random.key_data(key), impl=_PHILOX)


def as_threefry(key: Array) -> Array:
    """A typed threefry key, from a key of any kind."""
    words = _words(key)
    if jax.random.key_impl(key) != _THREEFRY:
        words = jax.random.bits(key, (2,), jnp.uint32)
    return jax.random.wrap_key_data(words, impl=_THREEFRY)


def fast_split(key: Array, shape: int | Shape = 2) -> Array:
    """`jax.random.split` at a fraction of its cost to run and to compile.

    Threefry and Philox give independent streams for any two keys that differ, so a child only has
    to be distinct: it is a scrambling, one to one, of its parent's 64 bits and its number.
    """
    words, impl = _words(key), jax.random.key_impl(key)
    if impl not in (_THREEFRY, _PHILOX):
        return jax.random.split(jax.random.wrap_key_data(words, impl=impl), shape)
    sizes = check_sizes("shape", shape, low=0)
    numbers = lax.iota(jnp.uint32, math.prod(sizes)).reshape(sizes)
    return jax.random.wrap_key_data(jnp.stack(_children(words, numbers), -1), impl=impl)


def _words(key: Array) -> Array:
    if (words := jax.random.key_data(_checked(key))).ndim != 1:
        raise ValueError(f"key: expected one key, got shape {words.shape[:-1]}; use jax.vmap")
    return words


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


def fast_draw(sampler: Callable[..., Array], key: Array, shape: Shape, dtype: Any) -> Array:
    """Call a sampler of `jax.random`, once. With a short last axis, it would not vectorise."""
    return materialize(sampler(fast_key(key), (math.prod(shape),), dtype)).reshape(shape)


def few_uniforms(key: Array, count: int, low: Any, high: Any) -> list[Array]:
    """Draw a few numbers, such as a start state, by scrambling the key as `fast_split` does.

    A rollout draws a start for every step. By Philox, that would be a third of CartPole's time.
    """
    words = _words(key)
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


def _checked(key: Any) -> Array:
    if not isinstance(key, Array | np.ndarray) or not (key.shape or _is_key(key)):
        raise ValueError(f"key: expected a JAX key, such as key_from_seed(0), got {key!r:.80}")
    return as_array("key", key)


def _is_key(value: Any) -> bool:
    return isinstance(value, Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
