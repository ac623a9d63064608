import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pulsatrix_jax as pj
from tests.helpers import assert_close, numbered


def test_rescaled_actions_span_the_inner_space(key):
    inner = pj.Pendulum(max_torque=3.0)
    env = pj.RescaleAction(inner)
    for action, torque in [(-1, -3), (0.5, 1.5), (4, 3)]:
        state, _ = env.reset(key)
        assert_close(env.step(key, state, [action]), inner.step(key, state, [torque]))
    with pytest.raises(ValueError, match="continuous actions"):
        pj.RescaleAction(pj.CartPole()).reset(key)


def test_wrappers_keep_time_limits_and_masks(key):
    env = pj.FrameStack(pj.HyperGrid(1, 2, max_steps=1), 2)
    state, result = env.step(key, env.reset(key)[0], 0)
    assert result.truncated and result.observation.tolist() == [[0], [1]]
    assert not env.replace(max_steps=2).step(key, env.reset(key)[0], 0)[1].truncated
    with pytest.raises(ValueError, match="masked out"):
        env.step(key, state, 0)
    assert not pj.FrameStack(pj.CartPole()).has_mask


@given(
    st.integers(0, 999), st.lists(st.sampled_from([0, 1, 7]), min_size=1, max_size=5).filter(any)
)
def test_running_moments_match_numpy(seed, sizes):
    rng = np.random.default_rng(seed)
    batches = [rng.normal([1000, 0], [1, 0.01], (size, 2)) for size in sizes]
    moments = pj.RunningMoments.empty((2,))
    for batch in batches:
        moments = moments.update(batch)
    values = np.concatenate(batches)
    np.testing.assert_allclose(moments.mean, values.mean(0), rtol=1e-6, atol=1e-7)
    np.testing.assert_allclose(moments.variance, values.var(0), rtol=1e-2, atol=1e-9)


def test_moments_survive_a_huge_count():
    moments = pj.RunningMoments.empty().replace(count=jnp.float32(2**31 - 8))
    for _ in range(24):
        moments = moments.update(jnp.array([-1.0, 1.0]))
    assert moments.normalize(2.0) == 2


def test_rewards_are_scaled_by_returns_that_restart_with_episodes():
    normalizer = pj.Normalizer.create(pj.VectorEnv(pj.CartPole(), 1), observations=False)
    normalizer = normalizer.update(numbered([[2], [2]], truncated=[[0], [1]]), 0.5)
    normalizer = normalizer.update(numbered([[4]]), 0.5).update(numbered([[1]]), 0.5)
    np.testing.assert_allclose(normalizer.reward(jnp.ones(())), 1 / np.std([2, 3, 4, 3]), rtol=1e-5)
    assert normalizer.observation(jnp.ones(4)).tolist() == [1] * 4
    assert not jax.tree.leaves(pj.Normalizer.create(pj.VectorEnv(pj.CartPole(), 1), False, False))


def test_a_wrapper_that_changes_observations_must_redo_the_mask(key):
    class Scaled(pj.Wrapper):
        def observe(self, physics):
            return self.env.observe(physics) / 7

    assert Scaled(pj.CartPole()).reset(key)[1].shape == (4,)
    with pytest.raises(ValueError, match="override valid_actions_mask too"):
        Scaled(pj.HyperGrid()).reset(key)


def test_a_tasks_own_truncation_passes_through_wrappers_unless_max_steps_replaces_it(key):
    class Spinning(pj.Pendulum):
        def is_truncated(self, physics):
            return physics.angular_velocity > 0

    def truncated(env):
        return env.step(
            key, env.reset_to(np.resize([1, 0, 4], env.observation_space.shape))[0], [0.0]
        )[1].truncated

    assert truncated(pj.FrameStack(pj.RescaleAction(Spinning(None)), 2))
    assert not truncated(pj.Wrapper(Spinning(None), max_steps=9))
    assert not truncated(pj.Wrapper(Spinning(9)))


def test_the_widest_bounds_are_rescaled_without_overflow():
    actions = pj.RescaleAction(pj.Pendulum(max_torque=3e38)).rescale(np.float32([[0], [0.5]]))
    np.testing.assert_allclose(actions, [[0], [1.5e38]])
