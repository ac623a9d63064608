import brax.envs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mujoco_playground import registry, wrapper

import pulsatrix_jax as pj
from pulsatrix_jax.core import trees
from pulsatrix_jax.interop import Brax, Playground
from pulsatrix_jax.interop.presets import pair_names, preset
from tests.helpers import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:Brax System")


class Relay(brax.envs.Env):
    """Passes a random number down a chain, whose first links the observation reads only later."""

    action_size, observation_size, backend = 1, 1, "none"

    def __init__(self, callback=False):
        self.callback = callback

    def reset(self, rng):
        info = {"rng": rng, "a": 2.0, "b": 1.0, "unread": jnp.zeros(99), "empty": jnp.zeros(0)}
        observation = {"state": jnp.zeros(1), "time": jnp.zeros(2)}
        return brax.envs.State(None, observation, 0.0, 0.0, {}, info)

    def step(self, state, action):
        rng, key = jax.random.split(state.info["rng"])
        info = state.info | {"rng": rng, "a": jax.random.uniform(key), "b": state.info["a"]}
        time = state.obs["time"] + 1
        if self.callback:
            time = jax.pure_callback(np.copy, time, time, vmap_method="sequential")
        observation = {"state": state.info["b"][None], "time": time}
        return state.replace(obs=observation, reward=action[0], done=time[0] >= 5, info=info)


def play(key, env, action, num_steps):
    envs = pj.VectorEnv(env, 2)
    actions = jnp.full((2, env.action_dim), action)
    return pj.rollout(key, envs, envs.reset(key)[0], lambda *_: (actions, None), num_steps)[1]


@pytest.mark.parametrize(
    ("adapter", "name", "load"),
    [
        (Playground, "CartpoleBalance", lambda n: registry.load(n, None, {"impl": "jax"})),
        (Brax, "hopper", lambda n: brax.envs.get_environment(n, backend="mjx")),  # With contacts.
    ],
)
def test_steps_match_the_raw_task(adapter, name, load, key):
    env = adapter.make(name)
    state, observation = env.reset(key)
    with jax.numpy_rank_promotion("allow"):
        peer = load(name)
        peer_state = jax.jit(lambda: trees.strongly_typed(peer.reset(key)))()
        peer_step = jax.jit(lambda *inputs: trees.strongly_typed(peer.step(*inputs)))
        assert_close(observation, peer_state.obs)
        for action in 0.1 * env.action_space.sample(key, (40,)):
            state, result = env.step(key, state, action)
            peer_state = peer_step(peer_state, action)
            assert_close(
                (result.observation, result.reward), (peer_state.obs, peer_state.reward), 2e-3
            )
            assert result.terminated == peer_state.done
            if result.done:
                break
    assert state.episode.length > 10
    assert len(jax.tree.leaves(state)) < len(jax.tree.leaves(peer_state)) / 4


def test_a_fall_terminates_and_the_time_limit_truncates(key):
    run = jax.jit(lambda env: play(key, env, 1.0, 12))
    steps = run(Brax.make("inverted_pendulum"))
    assert steps.terminated.sum() >= 4 and not steps.truncated.any()
    assert (abs(steps.next_observation[steps.terminated][:, 1]) > 0.2).all()
    starts = np.concatenate([steps.observation[0], steps.observation[1:][steps.terminated[:-1]]])
    assert abs(starts).max() <= 0.01 and len(np.unique(starts, axis=0)) == len(starts)

    length = int(steps.terminated[:, 0].argmax()) + 1
    at, before = (run(Brax.make("inverted_pendulum", max_steps=n)) for n in (length, length - 1))
    assert at.terminated[length - 1, 0] and at.truncated[length - 1, 0]
    assert before.truncated[length - 2, 0] and not before.terminated[length - 2, 0]
    assert_close(before.next_observation[length - 2, 0], steps.next_observation[length - 2, 0])


def test_playground_conforms_and_follows_its_config():
    pj.check_env(Playground.make("CartpoleBalance", max_steps=20), num_steps=50)
    assert Playground.make("CartpoleBalance").max_steps == 1000
    env = Playground.make("CartpoleBalance", episode_length=100, action_repeat=4)
    assert (env.max_steps, env.action_repeat) == (25, 4)
    wrapped = Playground.wrap(env.source.env)
    assert (wrapped.max_steps, wrapped.action_repeat) == (25, 4)
    assert Playground.wrap(env.source.env, max_steps=None).max_steps is None


@pytest.mark.parametrize("impl", [None, "rbg", "philox4x32"])
def test_a_task_that_keeps_its_key_takes_any_kind(impl):
    key = jax.random.key(0, impl=impl) if impl else jax.random.PRNGKey(0)
    env = Brax.wrap(Relay())
    state, _ = env.reset(key)
    for _ in range(3):
        state, result = env.step(key, state, [0.5])
    assert 0 < result.observation[0] < 1


def test_the_physics_is_lowered_for_cuda_at_the_highest_precision(key):
    env = Playground.make("CartpoleBalance")
    step = jax.jit(lambda key: env.step(key, env.reset(key)[0], jnp.ones(1)))
    lines = step.trace(key).lower(lowering_platforms=("cuda",)).as_text().splitlines()
    products = [line for line in lines if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_a_preset_trains_and_its_state_can_be_saved(key, tmp_path):
    agent = preset("ppo", "playground:cartpolebalance").agent
    state, metrics = pj.train(key, agent.replace(env=agent.env.replace(max_steps=128)), 2e5)
    returns = metrics["episode_return"]
    assert returns[-1] > returns[1] + 20
    pj.save(tmp_path / "state", state)
    assert_close(pj.load(tmp_path / "state", like=state), state)


@pytest.mark.parametrize("callback", [False, True])
def test_state_that_is_read_only_later_survives(callback, key):
    peer = Relay(callback)
    env = Brax.wrap(peer)
    (state, _), peer_state = env.reset(key), peer.reset(key)
    for _ in range(5):
        state, result = env.step(key, state, [0.5])
        peer_state = peer.step(jax.tree.map(jnp.asarray, peer_state), jnp.array([0.5]))
        assert_close(result.observation, peer_state.obs["state"])
    assert result.terminated and "info.empty" not in state.episode.physics.state
    assert ("info.unread" in state.episode.physics.state) == callback


def test_a_repeated_action_stops_at_a_termination(key, x64):
    steps = play(key, Brax.wrap(Relay(), action_repeat=2, observation_key="time"), 0.5, 4)
    assert steps.next_observation[:, 0, 0].tolist() == [2, 4, 5, 2]
    assert steps.reward[:, 0].tolist() == [1, 1, 0.5, 1]
    assert steps.terminated[:, 0].tolist() == [False, False, True, False]


@pytest.mark.parametrize(
    ("adapter", "name", "printed"),
    [
        (Playground, "cartpole-balance", "CartpoleBalance(impl='jax')"),
        (Brax, "InvertedPendulum", "inverted_pendulum(backend='mjx')"),
    ],
)
def test_equal_adapters_trace_once_and_print_alike(adapter, name, printed):
    traces = []
    limit = jax.jit(lambda env: traces.append(env) or env.max_steps)
    assert [limit(adapter.make(name, max_steps=n)) for n in (5, 6)] == [5, 6]
    assert [repr(env.source) for env in traces] == [printed]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pair_names("ppo", "playground:cartpolbalance"), "did you mean CartpoleBalance"),
        (lambda: pair_names("dqn", "brax:inverted_pendulum"), "choose from ppo, sac, impala"),
        (lambda: Playground.make("CartpoleBalance", episode_lenght=9), "episode_lenght"),
        (lambda: Playground.make("CartpoleBalance", impl="warp"), "expected 'jax'"),
        (lambda: Playground.wrap(wrapper.BraxAutoResetWrapper(Relay())), "BraxAutoResetWrapper"),
        (lambda: Brax.make("swimmer"), "unknown Brax task"),
        (lambda: Playground.wrap(Relay()), "MjxEnv"),
        (lambda: Brax.wrap(brax.envs.create("fast")), "without AutoResetWrapper"),
        (lambda: Brax.wrap(Relay(), observation_key="pixels").observation_dim, "state, time"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


class Scored(Relay):
    def reset(self, rng):
        return super().reset(rng).replace(metrics={"time": 0.0, "row": jnp.zeros(2)})

    def step(self, state, action):
        state = super().step(state, action)
        return state.replace(metrics=state.metrics | {"time": state.obs["time"][0]})


def test_whole_observations_and_summed_metrics_reach_an_agent(key):
    env = Brax.wrap(Scored(), observation_key=None, action_repeat=2)
    assert list(env.observation_space) == ["state", "time"]
    assert play(key, env, 0.0, 3).next_observation["time"][:, 0, 0].tolist() == [2, 4, 5]
    agent = pj.agents.PPO(env, num_envs=2, num_steps=4, hidden_sizes=())
    metrics = agent.step(agent.init(key))[1]
    assert metrics["env/time"] == 1 + 2 + 3 + 4 + 5 and "env/row" not in metrics


def test_the_listed_tasks_are_those_that_brax_registers():
    assert set(Brax.names()) == set(brax.envs._envs) - {"swimmer"}
