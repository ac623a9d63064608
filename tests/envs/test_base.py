import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pulsatrix_jax as pj
from tests.helpers import assert_close

START = np.float32([0, 0, 0.05, 0])


def after(env, action, start=START):
    return env.step(jax.random.key(0), env.reset_to(start)[0], action)[1]


def test_the_original_interface():
    for env, expected in [
        (pj.CartPole(), (4, 2, True)),
        (pj.ContinuousCartPole(), (4, 1, False)),
        (pj.HyperGrid(3), (3, 4, True)),
    ]:
        assert (env.observation_dim, env.action_dim, env.is_discrete) == expected
    assert pj.CartPole().reset_to(START[None])[1].tolist() == START.tolist()
    for form in (1.0, [1.0], np.int64([1]), np.uint8(1), True):
        assert_close(after(pj.CartPole(), form), after(pj.CartPole(), 1), 0)


@pytest.mark.parametrize(("push", "action"), [(-1, 0), (1, 1), (7, 1)])
def test_a_full_continuous_push_is_the_discrete_one(push, action):
    assert_close(after(pj.ContinuousCartPole(), [push]), after(pj.CartPole(), action), 0)


@pytest.mark.parametrize(
    ("env", "start", "action"),
    [
        *[(pj.CartPole(), START, action) for action in (2, -1, 0.5, np.nan)],
        *[(pj.ContinuousCartPole(), START, np.float32([x])) for x in (np.nan, np.inf)],
        (pj.HyperGrid(), np.float32([7, 0]), 0),
    ],
)
def test_a_bad_action_raises_or_ends_the_episode(env, start, action, key):
    state, _ = env.reset_to(start)
    for call in (
        lambda: env.step(key, state, action),
        jax.jit(lambda: env.step(key, state, action)),
    ):
        with pytest.raises(ValueError, match="action: expected"):
            call()
    step = jax.jit(lambda action: env.step(key, state, action)[1])
    result = step(action)
    assert result.terminated and np.isnan(result.reward)
    assert result.observation.tolist() == start.tolist()
    assert "action: expected" in pj.checkified(step)(action)[0].get()


def test_only_a_checkified_function_pays_for_messages(key):
    def step(action):
        return after(pj.CartPole(), action).reward

    def speed(force, action):
        return after(pj.ContinuousCartPole(force=force), action).observation[1]

    # Any effect would cost the jitted function its fast dispatch.
    assert not jax.make_jaxpr(jax.vmap(step))(np.arange(3)).effects
    jitted = jax.jit(step)
    assert np.isnan(jitted(2))
    error, reward = pj.checkified(jitted)(2)
    assert "action: expected" in error.get() and np.isnan(reward) and np.isnan(jitted(2))
    assert pj.checkified(jitted)(1)[0].get() is None
    assert "mapped index 2: action" in jax.vmap(pj.checkified(step))(np.arange(3))[0].get()
    assert "action: expected" in pj.checkified(jax.vmap(step))(np.arange(3))[0].get()
    error, _ = pj.checkified(jax.grad(jax.jit(speed)))(10.0, np.float32([np.nan]))
    assert "action: expected finite" in error.get()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: after(pj.CartPole(), [0, 1]), r"action: expected shape \(\) or \(1,\)"),
        (lambda: after(pj.ContinuousCartPole(), 0.5), r"action: expected shape \(1,\)"),
        (lambda: after(pj.CartPole(), "left"), "action: expected numbers"),
        (lambda: after(pj.CartPole(), 0, START[:3]), "initial_state"),
        (lambda: after(pj.CartPole(), 0, START * np.nan), "initial_state"),
        (lambda: after(pj.CartPole(max_steps=0), 0), "max_steps"),
        (lambda: after(pj.CartPole(max_steps=2**31), 0), "max_steps"),
        (lambda: after(pj.CartPole(cart_mass=-1), 0), "cart_mass"),
        (lambda: after(pj.CartPole(gravity=np.ones(3)), 0), "gravity"),
        (lambda: pj.make("CartPole-v0"), "choose from cartpole, continuous-cartpole"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_derived_constants_follow_their_fields():
    for heavy in (pj.CartPole(cart_mass=100), pj.CartPole().replace(cart_mass=100)):
        np.testing.assert_allclose(
            after(heavy, 1, np.zeros(4)).observation[1], 0.02 * 10 / 100, rtol=1e-3
        )


def test_gradients_reach_the_constructor():
    def spin(gravity):
        return after(pj.CartPole(gravity=gravity), 1).observation[3]

    np.testing.assert_allclose(jax.grad(spin)(9.8), (spin(10.8) - spin(8.8)) / 2, rtol=1e-3)


def test_an_equal_environment_does_not_retrace(key):
    traces = []

    @jax.jit
    def start(env):
        traces.append(None)
        return env.reset(key)

    for env in (
        pj.HyperGrid(2, 8),
        pj.HyperGrid(2.0, 8, 0.3, landscape="Standard"),
        pj.make("HYPER_GRID"),
    ):
        start(env)
    assert len(traces) == 1


def test_a_terminated_episode_pays_nothing_more(key):
    env = pj.HyperGrid()
    state, first = env.step(key, env.reset(key)[0], 2)
    state, second = env.step(key, state, 0)
    assert (first.reward > 0, second.reward, second.terminated) == (True, 0, True)
    assert second.observation.tolist() == [0, 0]


@pytest.mark.parametrize("max_steps", [None, 1e3])
def test_the_step_count_does_not_overflow(max_steps, key):
    env = pj.Pendulum(max_steps)
    state, _ = env.reset(key)
    state = state.replace(episode=state.episode.replace(length=jnp.int32(2**31 - 8)))
    for _ in range(24):
        state, result = env.step(key, state, [0.0])
        assert state.episode.length > 0
        assert result.truncated == (max_steps is not None)
