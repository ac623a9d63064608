"""Nested spaces and measures, through environments, wrappers, the normaliser and the exports."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env as check_with_gymnasium
from hypothesis import given
from hypothesis import strategies as st

import pulsatrix_jax as pj
from pulsatrix_jax.interop.gymnasium import Collector, GymnasiumEnv, GymnasiumVectorEnv
from pulsatrix_jax.interop.gymnasium.spaces import export_space, import_space
from tests.helpers import assert_close, random_policy, row
from tests.nested import Bandit, Panel

ARRAYS = st.sampled_from(
    [
        pj.Discrete(3),
        pj.MultiDiscrete([[2, 3], [1, 4]]),
        pj.Box(-1.0, 2.0, ()),
        pj.Box(3, 5, (2,), jnp.uint8),
    ]
)
SPACES = st.recursive(
    ARRAYS,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=2).map(pj.Tuple)
        | st.dictionaries(st.sampled_from("ba"), parts, min_size=1).map(pj.Dict)
    ),
    max_leaves=3,
)
ACTION = {"picks": [1, 2], "dial": 12.0}


@given(SPACES, st.integers(0, 9))
def test_membership_and_width_are_gymnasiums(space, seed):
    peer = export_space(space)
    peer.seed(seed)
    ours, theirs = jax.device_get(space.sample(jax.random.key(seed))), peer.sample()
    assert peer.contains(ours) and space.contains(theirs)
    assert not space.contains(jax.tree.map(lambda x: x + 4, ours))
    assert space.width == gymnasium.spaces.flatdim(peer)
    assert export_space(import_space("", peer)) == peer
    assert [x.shape for x in jax.tree.leaves(ours)] == [part.shape for part in space.parts]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pj.Dict({}), "one or more spaces"),
        (lambda: pj.Dict({"a": gymnasium.spaces.Discrete(2)}), "one or more spaces"),
        (lambda: pj.Dict({0: pj.Discrete(2)}), "string keys"),
        (lambda: pj.Tuple(pj.Discrete(2)), "a tuple of spaces"),
        (lambda: pj.MultiDiscrete(3), "a count for each entry"),
        (lambda: pj.MultiDiscrete((2, 0)), "nvec: expected at least 1"),
    ],
)
def test_a_bad_space_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ({"dial": 12.0}, r"action: expected a dict of \['dial', 'picks'\]"),
        (ACTION | {"picks": [2, 2]}, r"action\['picks'\]: expected whole numbers from 0, below"),
        (ACTION | {"picks": [1, 0.5]}, r"action\['picks'\]: expected whole"),
        (ACTION | {"dial": np.nan}, r"action\['dial'\]: expected finite"),
        (ACTION | {"dial": [12.0]}, r"action\['dial'\]: expected shape \(\)"),
    ],
)
def test_a_bad_action_names_its_part(action, message, key):
    with pytest.raises(ValueError, match=message):
        Panel().step(key, Panel().reset(key)[0], action)


def test_one_bad_traced_part_ends_its_own_episode_alone(key):
    envs = pj.VectorEnv(Panel(), 3)
    actions = {"picks": jnp.array([[1, 2], [1, 3], [0, 0]]), "dial": jnp.array([99, 12, jnp.inf])}
    _, step = jax.jit(envs.step)(key, envs.reset(key)[0], actions)
    assert np.isnan(step.reward).tolist() == step.terminated.tolist() == [False, True, True]


def test_a_fractional_action_is_bad_input_for_whole_numbers(key):
    env = Bandit(action_space=pj.Box(0, 4, (1,), jnp.int32))
    state, _ = env.reset(key)
    assert [env.step(key, state, [x])[1].reward for x in (3.0, 9)] == [3, 4]
    with pytest.raises(ValueError, match="action: expected whole numbers"):
        env.step(key, state, [2.24])
    assert np.isnan(jax.jit(env.step)(key, state, jnp.array([0.99]))[1].reward)
    assert pj.RescaleAction(env).step(key, state, [0.9])[1].reward == 4


def test_an_observation_of_another_structure_names_the_space(key):
    class Boxed(Panel):
        observation_space = pj.Box(0.0, 1.0, (2,))

    class Strayed(Panel):
        def observe(self, physics):
            return super().observe(physics | {"goal": physics["goal"] + 1})

    with pytest.raises(ValueError, match=r"Boxed.observe: .*its space is a Box, got a dict"):
        Boxed().reset(key)
    with pytest.raises(ValueError, match=r"observation\['rest'\]\[0\] 3 is outside"):
        pj.check_env(Strayed(), 5)


def test_wrappers_and_the_normaliser_go_part_by_part(key):
    env = pj.FrameStack(pj.RescaleAction(Panel()), 2)
    pj.check_env(env, 10)
    assert env.observation_space["rest"][0] == pj.MultiDiscrete((3, 3))
    assert_close(
        env.env.rescale({"picks": np.int32([1, 2]), "dial": 0.5}),
        {"picks": np.int32([1, 2]), "dial": 17.5},
    )
    envs = pj.VectorEnv(env, 4)
    steps = pj.rollout(key, envs, envs.reset(key)[0], random_policy(envs), 9)[1]
    goals, vectors = steps.observation["rest"]
    seen = pj.Normalizer.create(envs).update(steps).observation(steps.observation)
    assert_close(
        seen["rest"],
        (
            goals,
            (vectors - vectors.mean((0, 1), keepdims=True)) / vectors.std((0, 1), keepdims=True),
        ),
    )


def test_measures_are_those_at_each_episodes_end(key):
    envs = pj.VectorEnv(pj.Wrapper(Panel(actions="discrete", max_steps=2)), 200)
    state, steps, _ = pj.rollout(key, envs, envs.reset(key)[0], random_policy(envs), 5)
    solved = steps.reward[3] == 1
    assert solved.any() and (state.last_measures["success"] == solved).all()
    assert state.metrics["env/success"] == pytest.approx(solved.mean())


@pytest.mark.filterwarnings("ignore:.*(symmetric and normalized|not having a spec)")
def test_gymnasium_accepts_the_export():
    env = GymnasiumEnv(Panel())
    check_with_gymnasium(env)
    observation, _ = env.reset(seed=0)
    goal, vector = observation["rest"]
    picks = [int(observation["image"][4, 4, 0] > 0), goal]
    assert env.step({"picks": picks, "dial": 15 + 3 * vector[0]})[1::3] == (1, {"success": 1})


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_vector_export_keeps_final_observations_and_measures(mode, key):
    envs = GymnasiumVectorEnv(Panel(max_steps=2), 30, autoreset_mode=mode)
    envs.action_space.seed(0)
    assert envs.observation_space.contains(envs.reset(seed=0)[0])
    collector = Collector(envs, 0)
    steps = collector.collect(key, lambda *_: (envs.action_space.sample(), None), 4)
    assert_close(row(steps.next_observation, 0), row(steps.observation, 1))
    assert (steps.next_observation["rest"][1][1] != steps.observation["rest"][1][2]).all()
    assert (collector.last_measures["success"] == (steps.reward[3] == 1)).all()
