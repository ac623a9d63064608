"""These run against both gymnax 0.0.9 and 1.x."""

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import environment, spaces
from gymnax.wrappers.purerl import FlattenObservationWrapper

import pulsatrix_jax as pj
from pulsatrix_jax.interop import Gymnax
from pulsatrix_jax.interop.presets import pair_names, preset
from tests.helpers import assert_close, per_device, random_policy

# MNISTBandit downloads its data, and SimpleBandit fails in 0.0.9's own step.
NAMES = [name for name in Gymnax.names() if not name.endswith("Bandit-bsuite")]
IS_NEW = hasattr(environment.Environment, "is_truncated")


def limited(name, limit):
    env = Gymnax.make(name)
    return env.replace(params=env.params.replace(max_steps_in_episode=limit))


def play(key, env, action, num_steps, num_envs=1):
    envs = pj.VectorEnv(env, num_envs)
    actions = jnp.full((num_envs, *env.action_space.shape), action)
    return pj.rollout(key, envs, envs.reset(key)[0], lambda *_: (actions, None), num_steps)[1]


@pytest.mark.parametrize("name", NAMES)
def test_every_task_traces_with_its_declared_shapes(name, key):
    peer, params = gymnax.make(name)
    steps = jax.eval_shape(lambda env: play(key, env, 0, 3, 2), Gymnax.make(name))
    with jax.numpy_rank_promotion("allow"):
        assert steps.next_observation.shape == (3, 2, *peer.observation_space(params).shape)


@pytest.mark.parametrize("name", ["Pendulum-v1", "Breakout-MinAtar", "UmbrellaChain-bsuite"])
def test_tasks_conform(name):
    pj.check_env(Gymnax.make(name), num_steps=250)


@pytest.mark.parametrize("name", ["Breakout-MinAtar", "DiscountingChain-bsuite"])
def test_an_episode_matches_gymnaxs_own_step(name, key):
    (peer, params), env = gymnax.make(name), Gymnax.make(name)
    state, observation = env.reset(key)
    expected, peer_state = peer.reset(pj.fast_key(key), params)
    done = False
    while not done:
        assert_close(observation, expected)
        expected, peer_state, reward, *flags, _ = peer.step(key, peer_state, 1, params)
        state, result = env.step(key, state, 1)
        observation, done = result.observation, any(flags)
        assert (result.reward, result.done) == (reward, done)
    assert state.episode.length > 3 and (observation != expected).any()


def test_truncation_keeps_the_true_successor(key, x64):
    steps = play(key, limited("CartPole-v1", 2), 1, 4)
    assert steps.truncated[:, 0].tolist() == [False, True] * 2
    assert not steps.terminated.any() and (steps.reward == 1).all()
    ours = pj.VectorEnv(pj.CartPole(), 4)
    state, _ = ours.reset_to(steps.observation[:, 0])
    assert_close(steps.next_observation[:, 0], ours.step(key, state, [1] * 4)[1].next_observation)
    assert abs(steps.observation[2]).max() <= 0.05


@pytest.mark.parametrize("name", ["CartPole-v1", "Breakout-MinAtar"])
def test_a_termination_on_the_step_of_the_time_limit_is_one(name, key):
    run = jax.jit(lambda env: play(key, env, 0, 30))
    length = int(run(limited(name, 99)).terminated.argmax()) + 1
    at, before = run(limited(name, length)), run(limited(name, length - 1))
    assert at.terminated[length - 1] and at.truncated[length - 1]
    assert before.truncated[length - 2] and not before.terminated[: length - 1].any()


@pytest.mark.parametrize("name", ["CartPole-v1", "Breakout-MinAtar"])
def test_max_steps_can_outlast_gymnaxs_limit(name, key):
    longer = pj.Wrapper(limited(name, 2), max_steps=5)
    assert_close(play(key, longer, 0, 12), play(key, limited(name, 5), 0, 12))


HORIZONS = {"BernoulliBandit", "DiscountingChain", "GaussianBandit", "MetaMaze", "PointRobot"}


def test_exactly_the_tasks_with_a_horizon_have_no_time_limit():
    assert {n.split("-")[0] for n in NAMES if Gymnax.make(n).time_limit is None} == HORIZONS


@pytest.mark.parametrize(
    ("name", "finite_horizon", "terminates"),
    [
        ("BernoulliBandit-misc", None, True),
        ("DiscountingChain-bsuite", None, True),
        ("BernoulliBandit-misc", False, False),
        ("Pendulum-v1", True, True),
    ],
)
def test_a_horizon_terminates(name, finite_horizon, terminates, key):
    steps = play(key, limited(name, 3).replace(finite_horizon=finite_horizon), 0, 6)
    flags = steps.terminated, steps.truncated
    assert flags[not terminates][:, 0].tolist() == [0, 0, 1] * 2 and not flags[terminates].any()


class Walk(environment.Environment):
    """Leaves `max_steps_in_episode` at 1, and stops after 4 steps by a rule of its own."""

    def reset_env(self, key, params):
        return jnp.zeros(1), environment.EnvState(0)

    def step_env(self, key, state, action, params):
        state = environment.EnvState(state.time + 1)
        done = state.time >= (99 if IS_NEW else 4)
        return jnp.full(1, state.time, float), state, 1.0, done, {}

    def action_space(self, params):
        return spaces.Discrete(2)

    if IS_NEW:

        def is_truncated(self, state, params):
            return state.time >= 4


class Timed(Walk):
    """Stops one step after `max_steps_in_episode`."""

    def step_env(self, key, state, action, params):
        observation, new, reward, _, info = super().step_env(key, state, action, params)
        return observation, new, reward, (not IS_NEW) & self.is_late(new, params), info

    def is_late(self, state, params):
        return state.time > params.max_steps_in_episode

    if IS_NEW:
        is_truncated = is_late


@pytest.mark.parametrize(("kind", "length", "truncates"), [(Walk, 4, IS_NEW), (Timed, 2, True)])
def test_a_users_task_ends_where_gymnax_ends_it(kind, length, truncates, key):
    peer, ends = kind(), []
    _, state = peer.reset(key)
    for _ in range(8):
        _, state, _, *flags, _ = peer.step(key, state, 0)
        ends.append(any(flags))
    steps = play(key, pj.FrameStack(Gymnax.wrap(peer), 2), 0, 8)
    assert steps.done[:, 0].tolist() == ends and ends.index(True) + 1 == length
    assert (steps.truncated.any(), steps.terminated.any()) == (truncates, not truncates)
    assert play(key, Gymnax.wrap(Timed(), max_steps=3), 0, 3).done[:, 0].tolist() == [0, 0, 1]


def test_a_limit_at_the_tasks_own_end_conforms():
    pj.check_env(limited("DeepSea-bsuite", 8), num_steps=20)


def test_params_can_differ_per_instance(key):
    env = Gymnax.make("Pendulum-v1")
    batch = jax.vmap(lambda most: env.replace(params=env.params.replace(max_torque=most)))
    envs = pj.VectorEnv(batch(jnp.array([0.5, 2.0])), 2, batched=True)
    state, before = envs.reset(key)
    after = envs.step(key, state, jnp.full((2, 1), 9.0))[1].next_observation
    torques = ((after[:, 2] - before[:, 2]) / 0.05 - 15 * before[:, 1]) / 3
    np.testing.assert_allclose(torques, [0.5, 2.0], atol=1e-4)


def test_rollouts_run_under_shard_map(key):
    envs = pj.VectorEnv(Gymnax.make("CartPole-v1"), 2)

    def run(key):
        return pj.rollout(key, envs, envs.reset(key)[0], random_policy(envs), 20)[1]

    keys = jax.random.split(key)
    assert_close(per_device(run)(keys), jax.vmap(run)(keys))


def test_equal_adapters_trace_once_and_print_alike(key):
    traces = []
    reset = jax.jit(lambda env: traces.append(env) or env.reset(key)[1].shape)
    for name, size in (("DeepSea-bsuite", 4), ("deepsea_BSUITE", 4), ("DeepSea-bsuite", 5)):
        assert reset(Gymnax.make(name, size=size)) == (size, size)
    assert [repr(env.source) for env in traces] == [f"DeepSea-bsuite(size={n})" for n in (4, 5)]
    assert "0x" not in repr(Gymnax.wrap(*gymnax.make("CartPole-v1")))


@pytest.mark.parametrize(
    ("agent", "name"),
    [*((agent, "breakout-minatar") for agent in ("ppo", "impala", "dqn")), ("sac", "pendulum-v1")],
)
def test_presets_train(agent, name, key):
    agent, _ = preset(agent, f"Gymnax:{name}")
    assert ("ConvNet" in repr(agent)) == ("minatar" in name) and "0x" not in repr(agent.env)
    first = agent.init(key)
    state = first
    for _ in range(3 if agent.steps_per_update > 500 else 20):
        state, metrics = agent.step(state)
    assert all(np.isfinite(value) for name, value in metrics.items() if name != "episode_return")
    assert all(
        jax.tree.leaves(jax.tree.map(lambda a, b: (a != b).any(), first.params, state.params))
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pair_names("ppo", "gymnax:breakout"), "did you mean Breakout-MinAtar"),
        (lambda: pair_names("ppo", "gymnax:"), "choose from CartPole-v1"),
        (lambda: pair_names("sac", "gymnax:CartPole-v1"), "choose from ppo, dqn, impala"),
        (lambda: pair_names("dqn", "gymnax:Pendulum-v1"), "choose from ppo, sac, impala"),
        (
            lambda: Gymnax.wrap(FlattenObservationWrapper(gymnax.make("Catch-bsuite")[0])),
            "wrappers",
        ),
        (lambda: pj.check_env(limited("CartPole-v1", 0)), "max_steps_in_episode"),
        (lambda: Gymnax.wrap(gymnax.make("CartPole-v1")[0], {}).reset(None), "EnvParams"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_nested_spaces_and_info_are_passed_on(key):
    class Nested(Walk):
        def reset_env(self, key, params):
            return {"sum": 0.0}, environment.EnvState(0)

        def step_env(self, key, state, action, params):
            _, state, reward, done, _ = super().step_env(key, state, action, params)
            info = {"discount": 1.0, "time": state.time}
            return {"sum": action["pick"] + action["push"][0]}, state, reward, done, info

        def action_space(self, params):
            return spaces.Dict({"pick": spaces.Discrete(3), "push": spaces.Box(0, 1, (1,))})

    envs = pj.VectorEnv(Gymnax.wrap(Nested(), max_steps=2), 1)
    actions = {"pick": jnp.array([2]), "push": jnp.array([[0.5]])}
    state, steps, _ = pj.rollout(key, envs, envs.reset(key)[0], lambda *_: (actions, None), 3)
    assert steps.next_observation["sum"].tolist() == [[2.5]] * 3
    assert state.metrics == {"episode_return": 2, "env/time": 2}
