import functools

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector

import pulsatrix_jax as pj
from pulsatrix_jax.interop.gymnasium import Collector


class Clock(gymnasium.Env):
    """Observes 100 * episode + time, and pays the action. Even episodes terminate."""

    observation_space = spaces.Box(0, np.inf, (1,), np.float64)
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, length):
        self.length, self.episode, self.metadata = length, -1, {}

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return np.array([100.0 * self.episode]), {}

    def step(self, action):
        self.time += 1
        ends, even = self.time == self.length, self.episode % 2 == 0
        observation = np.array([100.0 * self.episode + self.time])
        return observation, action[0], ends and even, ends and not even, {}


def clocks(*lengths, mode=AutoresetMode.NEXT_STEP, wrap=lambda env: env):
    makers = [lambda n=n: wrap(Clock(n)) for n in lengths]
    return SyncVectorEnv(makers, autoreset_mode=mode, copy=False)


def constant(action):
    return lambda key, observations: (action, None)


def joined(parts):
    return jax.tree.map(lambda *x: np.concatenate(x), *parts)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_mode_gives_the_real_steps_in_order(mode, key):
    collector = Collector(clocks(1, 2, 5, mode=mode))
    collect = functools.partial(collector.collect, key, lambda _, x: (x / 2, x[:, 0]))
    steps = joined([collect(n) for n in (1, 4, 20, 2)])
    episode, time = np.divmod(np.arange(27)[:, None], [1, 2, 5])
    seen, ends = 100 * episode + time, time + 1 == [1, 2, 5]
    expected = pj.Transition(
        observation=seen[..., None],
        action=seen[..., None] / 2,
        reward=(seen / 2).clip(max=1),
        next_observation=seen[..., None] + 1,
        terminated=ends & (episode % 2 == 0),
        truncated=ends & (episode % 2 == 1),
        extras=seen,
    )
    jax.tree.map(np.testing.assert_array_equal, steps, expected)
    assert steps.observation.dtype == steps.reward.dtype == np.float32
    assert collector.last_length.tolist() == collector.last_return.tolist() == [1, 2, 5]
    assert collector.mean_return == 8 / 3


@pytest.mark.filterwarnings("ignore:.*fork")  # The workers use no JAX.
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_short_and_long_episodes_together_lose_and_delay_no_step(kind, key):
    envs = kind([functools.partial(Clock, n) for n in (5, 200)])
    collector, parts = Collector(envs), []
    for call in range(8):
        parts.append(collector.collect(key, constant(np.full((2, 1), call / 8)), 128))
        assert (parts[-1].reward == call / 8).all()
    envs.close()
    steps = joined(parts)
    episode, time = np.divmod(np.arange(8 * 128)[:, None], [5, 200])
    np.testing.assert_array_equal(steps.observation[..., 0], 100 * episode + time)
    np.testing.assert_array_equal(steps.truncated, (time + 1 == [5, 200]) & (episode % 2 == 1))


@pytest.mark.parametrize("name", ["CartPole-v1", "pulsatrix/CartPole-v0"])
def test_a_native_vector_environment_gives_no_dummy_step(name, key):
    envs = gymnasium.make_vec(name, 4, max_episode_steps=14)
    collector = Collector(vector.TransformReward(envs, lambda r: 2 * r), seed=0)
    steps = collector.collect(key, lambda _, x: (np.where([1, 1, 1, 0], 1, x[:, 2] > 0), None), 56)
    assert (steps.reward == 2).all() and steps.terminated.sum() > 8
    assert (abs(steps.next_observation[steps.terminated][:, 2]) > 0.2).all()
    assert (abs(steps.observation[1:][steps.done[:-1]]) <= 0.05).all()
    going = ~steps.done[:-1]
    np.testing.assert_array_equal(steps.observation[1:][going], steps.next_observation[:-1][going])
    moved = steps.observation[..., 0] + 0.02 * steps.observation[..., 1]
    np.testing.assert_allclose(steps.next_observation[..., 0], moved, atol=1e-6)
    assert np.flatnonzero(steps.done[:, 3]).tolist() == [13, 27, 41, 55]


def test_what_cannot_be_reset_in_part_is_refused(key):
    class Own(gymnasium.vector.VectorEnv):
        num_envs = 2

    wrappers = vector.NormalizeObservation, vector.NormalizeReward, vector.RecordEpisodeStatistics
    for envs in (Own(), *(wrap(clocks(2, 3)) for wrap in wrappers)):
        with pytest.raises(ValueError, match=f"this {type(envs).__name__} cannot.*same-step"):
            Collector(envs)
    alone = Collector(vector.NormalizeReward(clocks(2)))
    assert alone.collect(key, constant(np.ones((1, 1))), 4).done[:, 0].tolist() == [0, 1, 0, 1]


def test_neighbouring_seeds_share_no_start():
    envs = gymnasium.make_vec("CartPole-v1", 8, vectorization_mode="sync")
    starts = [Collector(envs, seed).observation for seed in (0, 1, 0)]
    assert len(np.unique(np.concatenate(starts), axis=0)) == 16


def test_observations_that_do_not_fit_32_bits_are_refused():
    def wrap(env):
        space = spaces.Box(0, 2**40, (1,), np.int64)
        return gymnasium.wrappers.TransformObservation(env, lambda x: np.array([2**32]), space)

    with pytest.raises(ValueError, match="observation: expected whole numbers that fit int32"):
        Collector(clocks(2, wrap=wrap))


def test_nested_observations_keep_their_final_value(key):
    def nest(env):
        space = spaces.Dict(a=env.observation_space, b=spaces.Tuple([spaces.Discrete(999)]))
        return gymnasium.wrappers.TransformObservation(
            env, lambda x: {"a": x, "b": (int(x[0]),)}, space
        )

    collector = Collector(clocks(2, 3, mode=AutoresetMode.SAME_STEP, wrap=nest))
    steps = collector.collect(key, constant(np.ones((2, 1))), 3)
    assert steps.next_observation["b"][0].T.tolist() == [[1, 2, 101], [1, 2, 3]]
    first = jax.tree.map(lambda x: x[0, 0], steps)
    assert jax.tree.map(jax.typeof, first) == jax.tree.map(
        lambda x: jax.typeof(np.asarray(x)), collector.example_transition()
    )


def test_extras_of_any_dtype_shape_and_strides_are_kept(key):
    def extras(x):
        return x.astype(jax.numpy.bfloat16), x[..., ::-2], x[..., :0], x[..., 0] > 0

    keys = []

    def policy(key, observations):
        keys.append(tuple(jax.random.key_data(key).tolist()))
        return np.ones(3, int), extras(observations)

    steps = Collector(gymnasium.make_vec("CartPole-v1", 3), seed=0).collect(key, policy, 30)
    jax.tree.map(np.testing.assert_array_equal, steps.extras, extras(steps.observation))
    assert len(set(keys)) == len(keys) == 30


def test_adding_is_in_place_and_keeps_each_stream_whole(key):
    collector, policy = Collector(clocks(2, 3)), constant(np.ones((2, 1)))
    old = pj.TrajectoryBuffer.like(collector.example_transition(), 1000, 2, pj.NStep(3, 1.0))
    largest = max(jax.tree.leaves(old), key=lambda x: x.size)
    address = largest.unsafe_buffer_pointer()
    buffer = collector.collect_into(key, policy, old, 12)
    assert largest.is_deleted()
    assert max(jax.tree.leaves(buffer), key=lambda x: x.size).unsafe_buffer_pointer() == address
    batch = jax.device_get(buffer.draw(key, 24))
    assert buffer.size == 24 and batch.reward.max() == 3
    np.testing.assert_array_equal((batch.next_observation - batch.observation)[:, 0], batch.reward)


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (np.ones(2), "expected it to return .actions, extras"),
        ((np.ones(3), None), "action: expected shape"),
        ((np.array([0, 2]), None), "whole numbers in Discrete.2., got 2"),
        ((np.array([0, 0.5]), None), "got 0.5"),
        ((np.ones(2), 1.0), "extras: expected shape"),
    ],
)
def test_a_bad_policy_is_named(outputs, message, key):
    with pytest.raises(ValueError, match=message):
        Collector(gymnasium.make_vec("CartPole-v1", 2)).collect(key, lambda *_: outputs, 1)


def test_other_bad_input_is_named(key):
    with pytest.raises(ValueError, match="make_vec"):
        Collector(gymnasium.make("CartPole-v1"))
    with pytest.raises(ValueError, match="finite"):
        Collector(clocks(2)).collect(key, constant(np.full((1, 1), np.nan)), 1)
    with pytest.raises(ValueError, match="expected a replay buffer"):
        Collector(clocks(2)).collect_into(key, constant(np.ones((1, 1))), [], 1)
