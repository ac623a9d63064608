"""Fresh episodes of a trained agent, on a JAX environment or on the host."""

import contextlib
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pulsatrix_jax.agents.base import Agent, State, check_agent, check_state
from pulsatrix_jax.core import checks, trees
from pulsatrix_jax.core.loops import match_carry
from pulsatrix_jax.core.tuning.dispatch import bound_jit
from pulsatrix_jax.core.tuning.random import fast_split
from pulsatrix_jax.core.types import Metrics, PyTree
from pulsatrix_jax.envs.host import HostEnvironment
from pulsatrix_jax.envs.vector import VectorEnv, VectorState, episode_metrics

ENDLESS_STEPS = 100_000
MAX_HOST_INSTANCES = 16


def evaluate(
    key: Array,
    agent: Agent,
    state: State,
    num_episodes: int = 100,
    *,
    greedy: bool = True,
    step_limit: int | None = None,
) -> Array:
    """Play fresh episodes through `act_with_memory`. On a JAX environment it can be traced.

    Args:
        key: A random key.
        agent: The agent.
        state: One seed's state.
        num_episodes: How many to play.
        greedy: Whether to take the best actions, or sample them.
        step_limit: An episode that outlasts it counts with its reward so far. By default every
            episode is whole, except that an environment with no time limit gets 100,000.

    Returns:
        The return of each episode, `[num_episodes]`.
    """
    return play_episodes(key, agent, state, num_episodes, greedy, step_limit)["episode_return"]


def play_episodes(
    key: Array,
    agent: Agent,
    state: State,
    num_episodes: int,
    greedy: bool = True,
    step_limit: int | None = None,
) -> Metrics:
    """`evaluate`, which gives each episode's measures too, under the names of a run's metrics."""
    check_agent(agent)
    check_state(state)
    num_episodes = checks.check_size("num_episodes", num_episodes)
    if step_limit is None:
        step_limit = ENDLESS_STEPS if agent.env.time_limit is None else checks.MAX_SIZE
    step_limit = checks.check_size("step_limit", step_limit)
    if isinstance(env := agent.env, HostEnvironment):
        env = env.replace(max_steps=min(step_limit, int(env.time_limit or step_limit)))
        return _play_on_host(key, agent, state, env, greedy, num_episodes)
    return _play(key, agent, state, VectorEnv(env, num_episodes), greedy, step_limit)


class _Play(NamedTuple):
    key: Array
    env_state: VectorState
    memory: PyTree
    results: Metrics
    running: Array
    length: Array


@functools.partial(jax.jit, static_argnums=4)
def _play(
    key: Array, agent: Agent, state: State, envs: VectorEnv, greedy: bool, step_limit: int
) -> Metrics:
    # Only each instance's first episode counts: taking the first to finish favours short ones.
    def step(play: _Play) -> _Play:
        key, act_key, step_key = fast_split(play.key, 3)
        observations, starts = play.env_state.observation, play.env_state.starts
        actions, memory = agent.act_with_memory(
            act_key, state, observations, play.memory, starts, greedy
        )
        env_state, transition = envs.step(step_key, play.env_state, actions)
        latest = episode_metrics(env_state.last_return, env_state.last_measures)
        results = trees.where(play.running & transition.done, latest, play.results)
        return _Play(
            key, env_state, memory, results, play.running & ~transition.done, play.length + 1
        )

    key, reset_key = fast_split(key)
    env_state, memory = envs.reset(reset_key)[0], agent.initial_memory(state, envs.num_envs)
    zeros = episode_metrics(env_state.last_return, env_state.last_measures)
    play = _Play(key, env_state, memory, zeros, jnp.ones(envs.num_envs, bool), jnp.int32(0))
    play = lax.while_loop(
        lambda play: play.running.any() & (play.length < step_limit), step, match_carry(step, play)
    )
    unfinished = episode_metrics(play.env_state.episode.total_reward, envs.measures(play.env_state))
    return trees.where(play.running, unfinished, play.results)


def _play_on_host(
    key: Array, agent: Agent, state: State, env: HostEnvironment, greedy: bool, num_episodes: int
) -> Metrics:
    if not checks.is_concrete((key, state)):
        env.refuse_tracing()
    count = min(num_episodes, MAX_HOST_INSTANCES)
    # Each instance plays a fixed number of episodes, so that short ones are not favoured.
    remaining = np.bincount(np.arange(num_episodes) % count)
    key, seed_key = fast_split(key)
    seeds = jax.random.randint(seed_key, (count,), 0, checks.MAX_SIZE).tolist()
    act = bound_jit(_act_greedily if greedy else _act_at_random, (agent, state))
    memory, episodes = agent.initial_memory(state, count), []
    with contextlib.closing(env.launch(seeds)) as instances:
        while remaining.any():
            key, actions, memory = act(key, instances.observation, memory, instances.starts)
            instances.step(actions)
            ended = instances.starts & (remaining > 0)
            latest = episode_metrics(instances.last_return, instances.last_measures)
            episodes += [{name: x[i] for name, x in latest.items()} for i in np.flatnonzero(ended)]
            remaining -= ended
    # A measure that only later episodes reported was 0 before.
    return {
        name: jnp.array([x.get(name, 0) for x in episodes], jnp.float32) for name in episodes[-1]
    }


def _act(greedy: bool, fixed: PyTree, key: Array, *seen: PyTree) -> PyTree:
    (agent, state), (key, act_key) = fixed, fast_split(key)
    return key, *agent.act_with_memory(act_key, state, *seen, greedy)


_act_greedily, _act_at_random = functools.partial(_act, True), functools.partial(_act, False)
