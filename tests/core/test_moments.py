import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pulsatrix_jax as pj


@given(st.floats(-(2.0**100), 2.0**100, width=32))
def test_a_constant_has_no_spread(constant):
    for value in (constant, 0.1, 1e6 + 0.1):
        values = np.full(1000, value, np.float32)
        mask = np.arange(1000) % 3 > 0
        assert not pj.standardize(values).any()
        assert not pj.standardize(np.where(mask, values, np.nan), mask).any()
        moments = pj.RunningMoments.empty().update(values).update(values[:7])
        assert (moments.mean, moments.variance) == (values[0], 0)
        assert not moments.normalize(values).any()


def test_a_constant_has_no_spread_over_shards_of_which_one_is_masked_out():
    values, mask = jnp.full((4, 333), 0.1), (jnp.arange(4) > 0)[:, None].repeat(333, 1)
    assert not pj.shard(pj.standardize, 4)(values, mask).any()
    assert not pj.shard(pj.standardize, 4)(values).any()
    assert not pj.standardize(values, jnp.zeros_like(mask)).any()


def test_a_small_spread_on_a_large_mean_is_kept():
    values = np.float32(1e6 + np.random.default_rng(0).normal(size=4096))
    exact = (values - values.mean(dtype=float)) / values.std(dtype=float)
    np.testing.assert_allclose(pj.standardize(values), exact, atol=1e-5)


@pytest.mark.parametrize(("size", "batch"), [(20_000_000, 8), (21_000_000, 21)])
def test_moments_of_a_long_drifting_stream(size, batch):
    values = np.float32(np.random.default_rng(0).normal(size=size) + np.linspace(50, 52, size))
    moments, _ = jax.lax.scan(
        lambda moments, x: (moments.update(x), None),
        pj.RunningMoments.empty(),
        values.reshape(-1, batch),
    )
    expected = values.mean(dtype=float), values.var(dtype=float), size
    np.testing.assert_allclose((moments.mean, moments.variance, moments.count), expected, 1e-5)
