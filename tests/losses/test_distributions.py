import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import pulsatrix_jax as pj
from tests.helpers import assert_close

MASK = np.array([True, False, True, True])


@pytest.mark.parametrize(
    ("distribution", "probs"),
    [
        (pj.Categorical(np.log([1.0, 9, 2, 5]), MASK), [1 / 8, 0, 2 / 8, 5 / 8]),
        (pj.Categorical(np.full(4, -1e9), MASK), [1 / 3, 0, 1 / 3, 1 / 3]),
        (pj.EpsilonGreedy(np.array([1.0, 9, 2, 0]), 0.3, MASK), [0.1, 0, 0.8, 0.1]),
        (pj.EpsilonGreedy(np.array([1.0, 1, 0, 0]), 0.0), [0.5, 0.5, 0, 0]),
    ],
)
def test_discrete_probabilities_and_frequencies(distribution, probs, key):
    probs = np.array(probs)
    assert_close(distribution.probs, probs)
    assert_close(np.exp([distribution.log_prob(action) for action in range(4)]), probs)
    assert distribution.mode() == probs.argmax()
    counts = np.bincount(jax.vmap(distribution.sample)(jax.random.split(key, 20_000)), minlength=4)
    assert not counts[probs == 0].any()
    assert stats.chisquare(counts[probs > 0], 20_000 * probs[probs > 0]).pvalue > 0.001


def test_masked_logits_have_probability_zero_and_finite_gradients():
    logits = jnp.array([-2000, jnp.nan, -2000, -2001])
    assert pj.Categorical(logits, MASK).probs[1] == 0
    entropy, gradient = jax.value_and_grad(lambda x: pj.Categorical(x, MASK).entropy())(logits)
    np.testing.assert_allclose(entropy, stats.entropy(special.softmax([0, 0, -1])), rtol=1e-5)
    assert np.isfinite(gradient).all() and gradient[1] == 0
    assert np.isfinite(jax.grad(lambda x: pj.Categorical(x, MASK).log_prob(0))(logits)).all()


@pytest.mark.parametrize(
    "distribution",
    [
        pj.Categorical(jnp.array([0, jnp.nan])),
        pj.Categorical(jnp.zeros(2), jnp.zeros(2, bool)),
        pj.EpsilonGreedy(jnp.array([0, jnp.nan]), 0.5),
    ],
)
def test_a_broken_policy_gives_an_invalid_action(distribution, key):
    assert distribution.sample(key) == distribution.mode() == -1


def test_bad_actions_have_no_probability():
    distribution = pj.Categorical(jnp.zeros((2, 3)))
    for actions in ([0, 3], [0], [0, 0.5]):
        with pytest.raises(ValueError, match="actions"):
            distribution.log_prob(actions)
    assert np.isnan(jax.jit(distribution.log_prob)(jnp.array([-1, 3]))).all()


def test_gaussian_matches_scipy(key):
    mean, std = np.float32([1, -2]), np.float32([0.5, 3])
    distribution, peer = pj.Gaussian(jnp.tile(mean, (5000, 1)), np.log(std)), stats.norm(mean, std)
    samples = distribution.sample(key)
    assert stats.kstest(peer.cdf(samples).ravel(), "uniform").pvalue > 0.001
    assert_close(distribution.log_prob(samples), peer.logpdf(samples).sum(1))
    assert_close(distribution.entropy()[0], peer.entropy().sum())


def test_tanh_gaussian_matches_the_change_of_variables(key):
    distribution = pj.TanhGaussian(jnp.full((500, 2), 0.3), jnp.log(0.5))
    actions, log_probs = distribution.sample_with_log_prob(key)
    x = np.asarray(actions, float)
    expected = (stats.norm(0.3, 0.5).logpdf(np.arctanh(x)) - np.log(1 - x**2)).sum(1)
    assert_close((log_probs, distribution.log_prob(actions)), (expected, expected), 1e-4)
    assert_close(distribution.sample(key), actions)


def test_tanh_gaussian_is_stable_at_saturation(key):
    def log_prob(mean):
        actions, log_prob = pj.TanhGaussian(mean, 0.0).sample_with_log_prob(key)
        return log_prob, actions

    gradient, actions = jax.grad(log_prob, has_aux=True)(jnp.array([100.0, -100.0]))
    assert actions.tolist() == [1, -1]
    assert_close(gradient, np.array([2.0, -2.0]))
    assert np.isfinite(pj.TanhGaussian(jnp.zeros(2), 0.0).log_prob(actions))


def test_each_row_can_have_its_own_epsilon():
    q_values = jnp.array([[1.0, 0], [1, 0]])
    assert pj.EpsilonGreedy(q_values, jnp.array([0.0, 1])).probs.tolist() == [[1, 0], [0.5, 0.5]]
    with pytest.raises(ValueError, match="epsilon"):
        pj.EpsilonGreedy(q_values, jnp.zeros(3)).log_prob([0, 0])


def test_a_half_precision_mean_gets_full_precision_noise(key):
    assert len(np.unique(pj.Gaussian(jnp.zeros(1000, jnp.bfloat16), 0.0).sample(key))) > 990


def test_a_narrow_squashed_gaussian_has_its_exact_density(key):
    mean = jnp.full((1000, 1), 0.5)
    policy = pj.TanhGaussian(mean, -20.0)
    noise = np.asarray(policy.noise(key), float)[:, 0]
    exact = -(noise**2) / 2 + 20 - np.log(2 * np.pi) / 2 - np.log(1 - np.tanh(0.5) ** 2)
    np.testing.assert_allclose(policy.sample_with_log_prob(key)[1], exact, rtol=1e-6)
