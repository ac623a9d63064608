"""Environments beside gymnax: random actions, auto-reset, and every transition kept."""

import functools
from collections.abc import Iterator
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pulsatrix_jax as pj
from benchmarks.timing import Row, Work

STEPS = 128


def _check_agreement(name: str) -> None:
    (peer, params), env, key = gymnax.make(name), pj.make(name), jax.random.key(0)
    observation, peer_state = peer.reset(key, params)
    state, _ = env.reset_to(observation)
    for action in env.action_space.sample(key, (5,)):
        observation, peer_state, *_ = peer.step(key, peer_state, action, params)
        state, result = env.step(key, state, action)
        np.testing.assert_allclose(result.observation, observation, atol=1e-5)


def gymnax_batch(name: str, num_envs: int) -> tuple[Any, Any]:
    """A step of `num_envs` instances, and their first `(observations, state)`."""
    env, params = gymnax.make(name)

    def step(key: Any, state: Any, actions: Any) -> Any:
        keys = jax.random.split(key, num_envs)
        return jax.vmap(env.step, (0, 0, 0, None))(keys, state, actions, params)[:4]

    keys = jax.random.split(jax.random.key(0), num_envs)
    return step, jax.vmap(env.reset, (0, None))(keys, params)


def _rollouts(num_envs: int, name: str = "CartPole-v1") -> dict[str, Work]:
    _check_agreement(name)
    envs = pj.VectorEnv(pj.make(name), num_envs)
    peer_step, peer_start = gymnax_batch(name, num_envs)

    def choose(key: Any) -> Any:
        if envs.is_discrete:
            return (envs.action_dim * jax.random.uniform(key, (num_envs,))).astype(jnp.int32)
        return jax.random.uniform(key, (num_envs, 1), minval=-1)

    def ours(carry: Any, _: None) -> Any:
        key, rollout_key = jax.random.split(carry[0])
        state, transitions, _ = pj.rollout(
            rollout_key, envs, carry[1], lambda key, _: (choose(key), None), STEPS
        )
        return (key, state), transitions

    def peer(carry: Any, _: None, unroll: int) -> Any:
        def step(carry: Any, _: None) -> Any:
            key, (observation, state) = carry
            key, action_key, step_key = jax.random.split(key, 3)
            actions = choose(action_key)
            following, state, rewards, done = peer_step(step_key, state, actions)
            return (key, (following, state)), (observation, actions, rewards, following, done)

        return lax.scan(step, carry, length=STEPS, unroll=unroll)

    key = jax.random.key(1)
    return {
        "ours": Work(ours, (key, envs.reset(key)[0])),
        "gymnax": Work(functools.partial(peer, unroll=1), (key, peer_start)),
        "gymnax, unroll 4": Work(functools.partial(peer, unroll=4), (key, peer_start)),
    }


def _steps(num_envs: int) -> dict[str, Work]:
    envs = pj.VectorEnv(pj.CartPole(), num_envs)
    peer_step, (_, peer_state) = gymnax_batch("CartPole-v1", num_envs)

    def ours(state: Any, inputs: Any) -> Any:
        return envs.step(inputs[0], state, inputs[1])

    def peer(state: Any, inputs: Any) -> Any:
        observation, state, *rest = peer_step(inputs[0], state, inputs[1])
        return state, (observation, *rest)

    inputs = jax.random.key(1), jnp.arange(num_envs) % 2
    return {
        "ours": Work(ours, envs.reset(inputs[0])[0], inputs),
        "gymnax": Work(peer, peer_state, inputs),
    }


def _vmapped_steps() -> dict[str, Work]:
    """A single environment under the user's own `vmap`, as gymnax is used."""
    env, keys = pj.CartPole(), jax.random.split(jax.random.key(0), 16)
    step = jax.vmap(env.step)
    ours = Work(lambda state, x: step(x[0], state, x[1]), jax.vmap(env.reset)(keys)[0])
    peer = _steps(16)["gymnax"]
    ours.inputs = keys, peer.inputs[1]
    return {"ours": ours, "gymnax": peer}


def rows() -> Iterator[Row]:
    wide = () if jax.default_backend() == "cpu" else (2**20,)
    for num_envs in (4, 128, 1009, 4096, *wide):
        build = functools.partial(_rollouts, num_envs)
        yield Row("CartPole rollout", f"{STEPS} x {num_envs}", "scan", build)
    yield Row("CartPole rollout", f"{STEPS} x 4", "vmap", functools.partial(_rollouts, 4), seeds=16)
    yield Row("CartPole rollout", f"{STEPS} x 128", "jit", functools.partial(_rollouts, 128))
    for name in ("Acrobot-v1", "MountainCar-v0", "Pendulum-v1"):
        build = functools.partial(_rollouts, 128, name)
        yield Row(f"{name.split('-')[0]} rollout", f"{STEPS} x 128", "scan", build)
    for interface, num_envs in (("jit", 16), ("jit", 4096), ("eager", 16)):
        build = functools.partial(_steps, num_envs)
        yield Row("CartPole step", f"{num_envs:,} envs", interface, build)
    yield Row("vmap(env.step)", "16 envs", "jit", _vmapped_steps)
