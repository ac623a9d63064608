import math

import jax.numpy as jnp
import numpy as np
import pytest

import pulsatrix_jax as pj


@pytest.mark.parametrize(
    "space",
    [
        pj.Discrete(3),
        pj.Box(-1.0, 2.0, (2, 3)),
        pj.Box.of((0, math.inf), (-math.inf, math.inf), (3, 4)),
        pj.Box(0, 255, (4,), jnp.uint8),
    ],
)
def test_samples_are_varied_members(space, key):
    samples = space.sample(key, (200,))
    assert (samples.shape, samples.dtype) == ((200, *space.shape), space.dtype)
    assert space.contains(samples).all()
    assert np.isfinite(samples).all()
    assert (np.ptp(samples, axis=0) > 0).all()


def test_membership():
    assert pj.Discrete(2).contains([0, 1, 2, -1, 0.5, math.nan]).tolist() == [1, 1, 0, 0, 0, 0]
    assert pj.Box.symmetric(1, 2).contains([[1, -2], [1.5, 0], [math.nan, 0]]).tolist() == [1, 0, 0]
    with pytest.raises(ValueError, match=r"expected shape \(2,\), got \(1,\)"):
        pj.Box.symmetric(1, 2).contains([0])


def test_done_is_either_end():
    ends = pj.Transition(0, 0, 0, 0, np.array([0, 0, 1, 1], bool), np.array([0, 1, 0, 1], bool))
    assert ends.done.tolist() == [False, True, True, True]


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (0, 2**31 - 1, np.int32),
        (2**31 - 3, 2**31 - 1, np.int32),
        (-np.inf, np.inf, np.int32),
        (2**32 - 3, 2**32 - 1, np.uint32),
        (2**24 + 1, 2**24 + 3, np.int32),
        (-128, 127, np.int8),
        (0.5, 3.5, np.uint8),
        (-3e38, 3e38, np.float32),
    ],
)
def test_samples_cover_extreme_bounds(low, high, dtype, key):
    space = pj.Box(low, high, (), dtype)
    samples = space.sample(key, (3000,))
    assert samples.dtype == dtype and space.contains(samples).all()
    if dtype != np.float32:
        low, high = np.ceil(max(low, np.iinfo(dtype).min)), np.floor(min(high, np.iinfo(dtype).max))
    shares = (np.asarray(samples, float) - low) / (high - low)
    assert 0 <= shares.min() < 0.01 and 0.99 < shares.max() <= 1 and abs(shares.mean() - 0.5) < 0.03


def test_a_half_bounded_space_is_not_sampled_at_its_bound_alone(key):
    samples = pj.Box(100, np.inf, ()).sample(key, (1000,))
    assert samples.min() > 100 and samples.std() > 0.5


def test_narrow_dtypes_are_compared_with_wide_bounds():
    assert pj.Discrete(300).contains(np.uint8(200))
    assert pj.Box(-1, 300, (), np.int32).contains(np.uint8(200))
    assert pj.Box(0, 2**32 - 1, (), np.uint32).contains(5)
    assert not pj.Box(0, 4, (), np.int32).contains(2.5)
