"""Random keys: from seeds, and of any kind that a user may bring."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pulsatrix_jax.core.checks import as_array, check_size, is_concrete

THREEFRY = "threefry2x32"


def key_from_seed(seed: ArrayLike = 42) -> Array:
    """Make a threefry key from an integer seed.

    Its two words are the states that follow `seed` in a linear congruential generator:

        s = 1664525 * s + 1013904223 mod 2**32

    Args:
        seed: A whole number from 0 to `2**32 - 1`. It may be traced.

    Returns:
        One typed key.

    >>> jax.random.key_data(key_from_seed(0)).tolist()
    [1013904223, 1196435762]
    """
    if _is_key(seed):
        raise ValueError("seed: expected a whole number, got a key")
    if is_concrete(seed):
        seed = np.uint32(check_size("seed", seed, low=0, high=2**32 - 1))
    elif jnp.shape(seed):
        raise ValueError(f"seed: expected one whole number, got {jax.typeof(seed)}")
    first = _next_lcg_state(jnp.asarray(seed).astype(jnp.uint32))
    return jax.random.wrap_key_data(jnp.stack([first, _next_lcg_state(first)]), impl=THREEFRY)


def _next_lcg_state(state: Array) -> Array:
    return state * np.uint32(1664525) + np.uint32(1013904223)


def as_threefry(key: Array) -> Array:
    """A typed threefry key, from a key of any kind."""
    words = key_words(key)
    if jax.random.key_impl(key) != THREEFRY:
        words = jax.random.bits(key, (2,), jnp.uint32)
    return jax.random.wrap_key_data(words, impl=THREEFRY)


def key_words(key: Array) -> Array:
    """The uint32 words of one key."""
    if (words := jax.random.key_data(check_key(key))).ndim != 1:
        raise ValueError(f"key: expected one key, got shape {words.shape[:-1]}; use jax.vmap")
    return words


def check_key(key: Any) -> Array:
    """Return `key` if it is a typed or a raw key, or a batch of them."""
    if not isinstance(key, Array | np.ndarray) or not (key.shape or _is_key(key)):
        raise ValueError(f"key: expected a JAX key, such as key_from_seed(0), got {key!r:.80}")
    return as_array("key", key)


def _is_key(value: Any) -> bool:
    return isinstance(value, Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
