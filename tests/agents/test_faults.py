"""Settings and tasks on which an agent could go wrong without a sign."""

from __future__ import annotations

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import pulsatrix_jax as pj
from pulsatrix_jax.agents import DQN, IMPALA, PPO, SAC
from tests.calls import AGENTS


class Arms(pj.Environment):
    """One step, in which the second arm pays 1 more than the first."""

    observation_space = pj.Box(0.0, 1.0, (1,))
    action_space = pj.Discrete(2)

    def initial_physics(self, key):
        return 0

    def dynamics(self, key, physics, action):
        return 0, 100 + action, True

    def observe(self, physics):
        return jnp.ones(1)


class Chain(pj.Environment):
    """Three steps that pay nothing, whatever the action."""

    observation_space = pj.Box(0.0, 1.0, (4,))
    action_space = pj.Box(-1.0, 1.0, (1,))

    def initial_physics(self, key):
        return 0

    def dynamics(self, key, time, action):
        return time + 1, 0.0, time == 2

    def observe(self, time):
        return jax.nn.one_hot(time, 4)


class Constant(nn.Module):
    outputs: tuple[float, ...]

    @nn.compact
    def __call__(self, x):
        return jnp.tile(self.param("outputs", lambda _: jnp.array(self.outputs)), (len(x), 1))


class StateValue(nn.Module):
    @nn.compact
    def __call__(self, observations, actions):
        return nn.Dense(1, use_bias=False, kernel_init=nn.initializers.zeros)(observations)


def test_normalised_rewards_keep_the_better_arm_better(key):
    agent = PPO(Arms(), 0.05, actor=Constant((0.5, 0)), hidden_sizes=(), normalize_rewards=True)
    state, _ = pj.train(key, agent, 5 * agent.steps_per_update)
    worse, better = state.normalizer.reward(jnp.array([100.0, 101.0]))
    assert better / worse == pytest.approx(1.01) and better < 11
    assert agent.act(key, state, jnp.ones((1, 1))) == 1


def test_the_ratio_starts_at_1_while_the_statistics_move(key):
    settings = {"normalize_observations": True, "hidden_sizes": (), "num_envs": 2}
    agent = IMPALA(pj.MountainCar(), actor=nn.Dense(3), lag=0, **settings)
    state = agent.init(key)
    for _ in range(3):
        before, (state, metrics) = state, agent.step(state)
        assert metrics["log_ratio"] < 1e-6
        assert (state.normalizer.observations.mean != before.normalizer.observations.mean).all()

    # At a ratio of 1, the surrogate is the mean of the standardised advantages.
    agent = PPO(pj.MountainCar(), actor=nn.Dense(3), num_epochs=1, num_minibatches=1, **settings)
    assert abs(agent.step(agent.init(key))[1]["policy_loss"]) < 1e-6


def test_sac_counts_every_steps_entropy_and_lowers_a_wide_start(key):
    class FixedTemperature(SAC):
        def update(self, state, progress):
            state, metrics = super().update(state, progress)
            return state.replace(params=state.params | {"log_temperature": jnp.float32(0)}), metrics

    sizes = {"num_steps": 3, "num_gradient_steps": 1, "capacity": 300, "learning_starts": 0}
    networks = {"actor": Constant((0.0, 2.5)), "critic": StateValue()}
    agent = FixedTemperature(Chain(), 0.05, 1.0, anneal=1.0, n_step=3, **sizes, **networks)
    state, _ = pj.train(key, agent, 5000 * agent.steps_per_update)
    assert -0.3 < state.params["actor"]["params"]["outputs"][1] < 0.1
    values = agent.q_values(state.params["critics"], jnp.eye(4)[:3], jnp.zeros((3, 1)))
    # The widest squashed Gaussian is within 0.01 of the uniform distribution's entropy, ln 2.
    np.testing.assert_allclose(values, [np.log(2) * np.array([2, 1, 0])] * 2, atol=0.06)


def test_evaluation_takes_a_long_episode_whole_and_sums_it_exactly(key):
    class Endless(Chain):
        def dynamics(self, key, time, action):
            return time, 0.1, False

    agent = PPO(Endless(max_steps=150_000), actor=Constant((0.0,)), hidden_sizes=())
    assert pj.evaluate(key, agent, agent.init(key), 1) == pytest.approx(15_000, rel=1e-6)


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        *((name, setting, 0) for name in AGENTS for setting in ("max_grad_norm", "learning_rate")),
        *((name, "target_rate", 0) for name in ("dqn", "sac")),
        *((name, "learning_starts", 101) for name in ("dqn", "sac")),
        ("dqn", "huber_delta", 0),
        ("ppo", "clip", 0),
        ("impala", "rho_bar", 0),
    ],
)
def test_a_run_that_cannot_learn_is_refused(name, setting, value, key):
    agent = AGENTS[name].replace(**{setting: value})
    for run in (lambda: pj.train(key, agent, 100), lambda: pj.fit(agent, 100)):
        with pytest.raises(ValueError, match=f"{setting}: expected"):
            run()


def test_postponed_annotations_keep_the_checks():
    class Copied(DQN):
        bonus: float = 0.5
        horizon: int = struct.field(pytree_node=False, default=3)
        widths: tuple[int, ...] = struct.field(pytree_node=False, default=(2,))

    class Heavy(pj.CartPole):
        load: float | None = None

    agent = Copied(pj.CartPole(), horizon=1e3, widths=[4, 5])
    assert (type(agent.horizon), agent.widths) == (int, (4, 5))
    with pytest.raises(ValueError, match="horizon: expected at least 1"):
        agent.replace(horizon=0)
    with pytest.raises(ValueError, match=r"bonus: expected shape \(\)"):
        agent.replace(bonus=np.ones(2)).check()
    with pytest.raises(ValueError, match=r"load: expected shape \(\)"):
        agent.replace(env=Heavy(load=np.ones(2))).check()
