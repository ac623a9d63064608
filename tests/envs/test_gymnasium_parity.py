import gymnasium
import jax
import numpy as np
import pytest

import pulsatrix_jax as pj

IDS = ["CartPole-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1"]


def choose(name, peer, observation, episode):
    """Random actions, then ones that reach the goal, the walls and the time limit."""
    if episode % 2 == 0 or name == "Pendulum-v1":
        return peer.action_space.sample()
    if name == "CartPole-v1":
        return int(observation @ [0.1, 0.3, 3, 1] > 0)
    push = np.sign(observation[-1] or 1)
    return np.float32([push]) if "Continuous" in name else int(push + 1)


@pytest.mark.parametrize("name", IDS)
def test_matches_step_for_step(name, x64, key):
    peer, env = gymnasium.make(name), pj.make(name)
    peer.action_space.seed(0)
    ends = set()
    for episode in range(4):
        observation, _ = peer.reset(seed=episode)
        state, _ = env.reset_to(observation)
        done = False
        while not done:
            # Both sides start each step from the same numbers, or chaos would magnify rounding.
            physics = env.reset_to(observation)[0].episode.physics
            state = state.replace(episode=state.episode.replace(physics=physics))
            action = choose(name, peer, observation, episode)
            observation, reward, terminated, truncated, _ = peer.step(action)
            state, result = env.step(key, state, action)
            np.testing.assert_allclose(result.observation, observation, rtol=1e-4, atol=2e-5)
            np.testing.assert_allclose(result.reward, reward, rtol=1e-5, atol=1e-5)
            assert (bool(result.terminated), bool(result.truncated)) == (terminated, truncated)
            done = terminated or truncated
        ends.add("terminated" if terminated else "truncated")
    assert ends == ({"truncated"} if name == "Pendulum-v1" else {"terminated", "truncated"})


@pytest.mark.parametrize("name", IDS)
def test_free_running_episodes_match_in_float64(name, key):
    peer = gymnasium.make(name)
    peer.action_space.seed(1)
    peer.reset(seed=1)
    with jax.enable_x64():
        env = pj.make(name)
        state, _ = env.reset(key)
        peer.unwrapped.state = np.array(state.episode.physics)
        for _ in range(100):
            action = peer.action_space.sample()
            observation, _, terminated, _, _ = peer.step(action)
            state, result = env.step(key, state, action)
            np.testing.assert_allclose(result.observation, observation, atol=2e-5)
            if terminated:
                break


@pytest.mark.parametrize("name", IDS)
def test_spaces_and_starts_match(name, key):
    peer, env = gymnasium.make(name), pj.make(name)
    np.testing.assert_allclose(env.observation_space.low, peer.observation_space.low, rtol=1e-6)
    np.testing.assert_allclose(env.observation_space.high, peer.observation_space.high, rtol=1e-6)
    assert env.action_space.shape == peer.action_space.shape
    assert env.max_steps == peer.spec.max_episode_steps
    theirs = np.array([peer.reset(seed=seed)[0] for seed in range(2000)])
    ours = np.asarray(pj.VectorEnv(env, 2000).reset(key)[1])
    gaps = np.quantile(ours, [0, 0.25, 0.5, 0.75, 1], 0) - np.quantile(
        theirs, [0, 0.25, 0.5, 0.75, 1], 0
    )
    assert (abs(gaps) <= 0.06 * np.ptp(theirs, axis=0)).all()
