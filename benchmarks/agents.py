"""Whole updates beside rejax, on CartPole with the same networks and batch sizes."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import rejax

import pulsatrix_jax as pj
from benchmarks.timing import Row, Work


def _count_parameters(tree: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def _settled(step: Any, state: Any) -> Any:
    """rejax starts some counters as Python numbers; give them the types that a step returns."""
    after = jax.eval_shape(step, state)
    return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), state, after)


def _ppo(num_envs: int, num_steps: int) -> dict[str, Work]:
    sizes = {"num_envs": num_envs, "num_steps": num_steps, "num_epochs": 4, "num_minibatches": 4}
    agent = pj.agents.PPO(pj.CartPole(), entropy_weight=0.01, **sizes)
    peer = rejax.PPO.create(env="CartPole-v1", agent_kwargs={"activation": "tanh"}, **sizes)
    key = jax.random.key(0)
    state, peer_state = agent.init(key), _settled(peer.train_iteration, peer.init_state(key))
    theirs = _count_parameters((peer_state.actor_ts.params, peer_state.critic_ts.params))
    assert _count_parameters(state.params) == theirs
    return {
        "ours": Work(lambda state, _: agent.step(state), state),
        "rejax": Work(lambda state, _: (peer.train_iteration(state), None), peer_state),
    }


def rows() -> Iterator[Row]:
    seeds = 16 if jax.default_backend() == "cpu" else 1024
    for interface in ("scan", "vmap", "jit"):
        yield Row("PPO update", "4 envs x 128", interface, functools.partial(_ppo, 4, 128), seeds)
    yield Row("PPO update", "96 envs x 50", "scan", functools.partial(_ppo, 96, 50))
