import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pulsatrix_jax.core.tuning.trigonometry import cos, sin, sin_cos


@pytest.mark.parametrize("scale", [1e-20, 1e-3, 1, 10, 1e4, 1e6, 1e30])
def test_against_float64(scale):
    angles = np.random.default_rng(0).uniform(-scale, scale, 50_000).astype(np.float32)
    allowed = 2e-7 * min(scale, 1) if scale <= 1e4 else np.spacing(np.float32(scale))
    sines, cosines = sin_cos(angles)
    assert abs(sines - np.sin(angles.astype(float))).max() <= allowed
    assert abs(cosines - np.cos(angles.astype(float))).max() <= max(allowed, 2e-7)
    assert max(abs(sines).max(), abs(cosines).max()) <= 1


def test_gradients_and_special_values(x64):
    angles = jnp.linspace(-7, 7, 101)
    tolerance = 1e-15 if x64 else 1e-6
    np.testing.assert_allclose(jax.vmap(jax.grad(sin))(angles), np.cos(angles), atol=tolerance)
    np.testing.assert_allclose(jax.vmap(jax.grad(cos))(angles), -np.sin(angles), atol=tolerance)
    assert sin_cos(jnp.zeros(())) == (0, 1)
    assert np.isnan(sin_cos(jnp.array([jnp.nan, jnp.inf, -jnp.inf]))).all()
