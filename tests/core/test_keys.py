import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pulsatrix_jax as pj
from pulsatrix_jax.core.keys import random_indices


@given(st.integers(0, 2**32 - 1))
def test_key_words_are_the_next_two_lcg_states(seed):
    first = (1664525 * seed + 1013904223) % 2**32
    key = pj.key_from_seed(seed)
    assert jax.random.key_data(key).tolist() == [first, (1664525 * first + 1013904223) % 2**32]
    assert jax.random.key_impl(key) == "threefry2x32"


def test_traced_and_typed_seeds_agree(x64):
    keys = jax.vmap(pj.key_from_seed)(jnp.arange(3))
    assert all(keys[seed] == pj.key_from_seed(seed) for seed in range(3))
    assert pj.key_from_seed() == pj.key_from_seed(42.0) == pj.key_from_seed(np.int64(42))


@pytest.mark.parametrize("seed", [-1, 2**32, 2**80, 0.5, "1", [1, 2], jax.random.key(0)])
def test_bad_seeds_are_refused(seed):
    with pytest.raises(ValueError, match="seed"):
        pj.key_from_seed(seed)


@pytest.mark.parametrize("bound", [1, 7, 3 * 2**29, 2**31 - 1])
def test_indices_scale_64_bits_exactly(bound, key):
    high, low = jax.random.bits(pj.fast_key(key), (2, 500), jnp.uint32).tolist()
    expected = [((h << 32) + x) * bound >> 64 for h, x in zip(high, low, strict=True)]
    assert random_indices(key, 500, jnp.int32(bound)).tolist() == expected


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "philox4x32"])
def test_fast_split_keeps_the_kind_of_key(impl):
    keys = pj.fast_split(jax.random.key(0, impl=impl), 100)
    assert jax.random.key_impl(keys) == impl
    assert len(np.unique(jax.random.key_data(keys), axis=0)) == 100


def test_raw_keys_work():
    assert pj.CartPole().reset(jax.random.PRNGKey(3))[1].tolist() == (
        pj.CartPole().reset(jax.random.key(3))[1].tolist()
    )
