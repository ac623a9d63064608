import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import pulsatrix_jax as pj
from pulsatrix_jax.core.tuning.random import few_uniforms, random_indices, random_permutations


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


def test_a_tree_of_splits_from_neighbouring_seeds_has_no_repeat():
    def descendants(seed):
        levels = [jax.random.key(seed)[None]]
        for count in (40, 3, 2, 2):
            levels.append(jax.vmap(lambda k, n=count: pj.fast_split(k, n))(levels[-1]).ravel())
        return jax.random.key_data(jnp.concatenate(levels))

    words = np.asarray(jax.jit(jax.vmap(descendants))(jnp.arange(500))).reshape(-1, 2)
    assert len(np.unique(words.view(np.uint64))) == len(words) == 440_500


def test_few_uniforms_are_uniform_and_independent(key):
    keys = pj.fast_split(key, 100_000)
    x = np.array(jax.jit(jax.vmap(lambda key: few_uniforms(key, 4, -1, 3)))(keys))
    assert x.min() >= -1 and x.max() < 3
    assert all(stats.kstest(row, "uniform", (-1, 4)).pvalue > 1e-3 for row in x)
    # Pairs within one draw, and across the draws of neighbouring keys.
    for a, b in [*itertools.combinations(x, 2), (x[0, 1:], x[0, :-1]), (x[0, 1:], x[1, :-1])]:
        counts = np.histogram2d(a, b, 32, [(-1, 3)] * 2)[0]
        assert stats.chisquare(counts.ravel()).pvalue > 1e-3


@pytest.mark.parametrize("length", [1, 4, 129])
def test_permutations_are_uniform(length, key):
    orders = np.asarray(jax.jit(random_permutations, static_argnums=(1, 2))(key, 24_000, length))
    assert (np.sort(orders) == np.arange(length)).all()
    if length == 4:
        counts = np.unique(orders, axis=0, return_counts=True)[1]
        assert len(counts) == 24 and stats.chisquare(counts).pvalue > 1e-3
    if length == 129:  # Where one element goes, and how far its neighbour lands from it.
        gaps = (orders[:, 1].astype(int) - orders[:, 0]) % length
        for counts in (np.bincount(orders[:, 0]), np.bincount(gaps)[1:]):
            assert stats.chisquare(counts).pvalue > 1e-3


def test_raw_keys_work():
    assert pj.CartPole().reset(jax.random.PRNGKey(3))[1].tolist() == (
        pj.CartPole().reset(jax.random.key(3))[1].tolist()
    )


def test_the_coordinates_of_starts_are_independent(key):
    _, starts = pj.VectorEnv(pj.CartPole(), 2**22).reset(key)
    bits = ((np.asarray(starts, float) + 0.05) * 40960).astype(int).clip(0, 4095).T
    pairs = [*itertools.combinations(bits, 2), (bits[0, ::2], bits[0, 1::2])]
    assert min(stats.chisquare(np.bincount(a ^ b)).pvalue for a, b in pairs) > 1e-4
