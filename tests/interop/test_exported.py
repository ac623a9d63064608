import pickle

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import pulsatrix_jax as pj
from pulsatrix_jax.envs.registry import ENVIRONMENTS
from pulsatrix_jax.interop.gymnasium import GymnasiumEnv, GymnasiumVectorEnv
from tests.helpers import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*(Box|not having a spec)")
GRID = pj.HyperGrid(side_length=3, max_steps=4)


class Stairs(pj.Environment):
    """Action 1 climbs, and is masked out at the top."""

    observation_space, action_space = pj.Discrete(2), pj.Discrete(2)

    def initial_physics(self, key):
        return 0

    def dynamics(self, key, floor, action):
        return floor + action, 1.0, False

    def observe(self, floor):
        return floor

    def valid_actions_mask(self, floor):
        return jnp.stack([True, floor == 0])


@pytest.mark.parametrize("kind", ENVIRONMENTS.values())
def test_every_id_passes_gymnasiums_check(kind):
    env = gymnasium.make(f"pulsatrix/{kind.__name__}-v0", render_mode="rgb_array")
    check_env(env.unwrapped)
    assert env.spec.max_episode_steps == kind().max_steps
    assert env.unwrapped.render().std() > 0


def test_cartpole_matches_gymnasiums_through_both_ends():
    for limit, ending in ((5, (False, True)), (500, (True, False))):
        theirs = gymnasium.make("CartPole-v1", max_episode_steps=limit)
        ours = gymnasium.make("pulsatrix/CartPole-v0", max_episode_steps=limit)
        ours.reset(options={"initial_state": theirs.reset(seed=0)[0]})
        flags = (False, False)
        while not any(flags):
            expected, result = theirs.step(1), ours.step(1)
            np.testing.assert_allclose(result[0], expected[0], atol=1e-5)
            assert result[1:] == expected[1:]
            flags = result[2:4]
        assert flags == ending


def test_ten_thousand_random_hypergrid_episodes_treat_a_masked_move_as_stop():
    env, rng = gymnasium.make("pulsatrix/HyperGrid-v0", side_length=3), np.random.default_rng(0)
    masked = 0
    for _ in range(10_000):
        (cell, info), done = env.reset(), False
        while not done:
            assert info["action_mask"].tolist() == [cell[0] < 2, cell[1] < 2, 1]
            action, before = rng.integers(3), cell.tolist()
            blocked = action < 2 and before[action] == 2
            cell, reward, done, _, info = env.step(action)
            assert done == (blocked or action == 2) == (cell.tolist() == before) == (reward > 0)
            masked += blocked
    assert masked > 1000


@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_export_matches_gymnasiums_own_vectorizer(mode):
    ours = GymnasiumVectorEnv(GRID, 5, autoreset_mode=mode)
    theirs = SyncVectorEnv([lambda: GymnasiumEnv(GRID)] * 5, autoreset_mode=mode)
    assert data_equivalence(ours.reset(), theirs.reset(), exact=True)
    assert (ours.observation_space, ours.action_space) == (
        theirs.observation_space,
        theirs.action_space,
    )
    ends = 0
    for actions in np.random.default_rng(0).choice(3, (60, 5), p=[0.45, 0.45, 0.1]):
        result = ours.step(actions)
        assert data_equivalence(result, theirs.step(actions), exact=True)
        ends += np.sum([result[2], result[3] & ~result[2]], 1)
        if mode == AutoresetMode.DISABLED and (done := result[2] | result[3]).any():
            with pytest.raises(gymnasium.error.ResetNeeded, match="reset_mask"):
                ours.step(actions)
            first, second = (envs.reset(options={"reset_mask": done})[0] for envs in (ours, theirs))
            np.testing.assert_array_equal(first, second)
    assert ends.min() > 5


def test_make_vec_suits_gymnasiums_wrappers_and_starts_every_episode_afresh():
    envs = gymnasium.make_vec(
        "pulsatrix/CartPole-v0", 3, max_episode_steps=2, render_mode="rgb_array"
    )
    assert envs.metadata["autoreset_mode"] == AutoresetMode.NEXT_STEP
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(envs)
    first, _ = envs.reset(seed=0)
    steps = [envs.step([0, 1, 1]) for _ in range(6)]
    assert [step[3].all() for step in steps] == [False, True, False] * 2
    assert steps[4][4]["episode"]["r"].tolist() == [2, 2, 2]
    assert len(np.unique([first, steps[2][0], steps[5][0]])) == 3 * 3 * 4
    np.testing.assert_array_equal(envs.reset(seed=0)[0], first)
    assert [(frame.dtype, frame.shape[2]) for frame in envs.render()] == [(np.uint8, 3)] * 3


def test_a_users_mask_raises_unless_there_is_a_fallback():
    check_env(GymnasiumEnv(Stairs(), fallback_action=0))
    env = GymnasiumEnv(Stairs())
    env.reset()
    assert env.step(1)[0] == 1
    with pytest.raises(ValueError, match="not masked out, got 1"):
        env.step(1)


def test_a_pickled_copy_goes_on_alike():
    env = gymnasium.make("pulsatrix/CartPole-v0")
    env.reset(seed=0)
    copy = pickle.loads(pickle.dumps(env))
    assert data_equivalence((copy.step(0), copy.reset()), (env.step(0), env.reset()), exact=True)


@pytest.mark.parametrize(
    ("name", "action"),
    [
        *(("CartPole", action) for action in (2, -1, 0.5, [0, 1], None, 2**32)),
        *(("Pendulum", action) for action in (np.float32([np.nan]), [1e300], 1.0)),
    ],
)
def test_bad_actions_raise(name, action):
    env = gymnasium.make(f"pulsatrix/{name}-v0").unwrapped
    env.reset()
    with pytest.raises(ValueError, match="action: expected"):
        env.step(action)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GymnasiumEnv("cartpole"), "expected an Environment"),
        (lambda: GymnasiumEnv(GRID, "ansi"), "render_mode"),
        (lambda: GymnasiumEnv(Stairs(), "rgb_array"), "no method draw"),
        (lambda: GymnasiumEnv(GRID, fallback_action=3), "at most 2"),
        (lambda: GymnasiumEnv(GRID).step(0), "call reset"),
        (lambda: GymnasiumEnv(GRID).reset(options={"low": 0}), "got 'low'"),
        (lambda: GymnasiumEnv(GRID).reset(options={"initial_state": [0, 3]}), "initial_state"),
        (lambda: GymnasiumVectorEnv(GRID, 0), "num_envs"),
        (lambda: GymnasiumVectorEnv(GRID, 5, autoreset_mode="later"), "autoreset_mode"),
        (lambda: GymnasiumVectorEnv(GRID, 5).reset(options={"reset_mask": [1]}), "reset_mask"),
        (lambda: gymnasium.make("pulsatrix/CartPole-v0", max_steps=501), "max_episode_steps"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, gymnasium.error.ResetNeeded), match=message):
        call()


def test_the_vector_export_takes_the_calls_that_gymnasiums_own_take():
    env = pj.Pendulum(max_steps=1)
    for envs in (SyncVectorEnv([lambda: GymnasiumEnv(env)] * 3), GymnasiumVectorEnv(env, 3)):
        first, _ = envs.reset(seed=[5, 6, 5])
        again, _ = envs.reset(seed=[None, 5, None])
        assert (first[0] == first[2]).all() and (first[0] == again[1]).all()
        assert (again[0] == again[2]).all() and (again[0] != first[0]).all()
        assert_close(first[1], GymnasiumEnv(env).reset(seed=6)[0])
        assert envs.call("render") == (None,) * 3
        assert envs.get_attr("action_space")[0] == envs.single_action_space
        envs.reset(options={"initial_state": [0, 1, 0]})
        np.testing.assert_allclose(envs.step([[0.0]] * 3)[0][:, 2], 0.75)
        assert not envs.step(np.full((3, 1), np.nan))[1].any()  # This step only resets.
        with pytest.raises((ValueError, AssertionError), match="3"):
            envs.reset(seed=[1, 2])


def test_the_vector_exports_fields_can_be_set_for_each_instance():
    envs = GymnasiumVectorEnv(pj.RescaleAction(pj.Pendulum()), 2)
    envs.reset(options={"initial_state": [0, 1, 0]})
    envs.set_attr("gravity", [2.0, 4.0])
    np.testing.assert_allclose(envs.step([[0.0]] * 2)[0][:, 2], [0.15, 0.3], 1e-6)
    envs.set_attr("time_step", 0.1)
    envs.reset(options={"initial_state": [0, 1, 0]})
    np.testing.assert_allclose(envs.step([[0.0]] * 2)[0][:, 2], [0.3, 0.6], 1e-6)
    assert envs.get_attr("gravity") == (2, 4) and envs.get_attr("max_steps") == (200, 200)
    with pytest.raises(ValueError, match="mass: expected"):
        envs.set_attr("mass", -1)
    with pytest.raises(ValueError, match="got 'gravty'"):
        envs.set_attr("gravty", 1)
