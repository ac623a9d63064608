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
