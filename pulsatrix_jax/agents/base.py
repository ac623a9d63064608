"""What an agent is, and the two loops that all agents share: `train` and `evaluate`."""

import abc
import dataclasses
import functools
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pulsatrix_jax.agents.parallel import sharded_initial_state, sharded_update
from pulsatrix_jax.buffers.base import Buffer
from pulsatrix_jax.buffers.rollout import RolloutBuffer
from pulsatrix_jax.core import checks
from pulsatrix_jax.core.keys import fast_split
from pulsatrix_jax.core.loops import match_carry, scan
from pulsatrix_jax.core.nans import is_debugging_nans
from pulsatrix_jax.core.nodes import Polymorphic
from pulsatrix_jax.core.types import PyTree
from pulsatrix_jax.envs.base import Environment, check_environment
from pulsatrix_jax.envs.normalization import Normalizer
from pulsatrix_jax.envs.vector import VectorEnv, VectorState

ENDLESS_STEPS = 100_000

Metrics: TypeAlias = dict[str, Array]
"""Named measures of an update."""


class Agent(Polymorphic, abc.ABC):
    """An environment and hyperparameters. Everything that changes lives in the state."""

    env: Environment
    num_envs: int = struct.field(pytree_node=False, kw_only=True)
    num_shards: int = struct.field(pytree_node=False, default=1, kw_only=True)
    """Divide the environments and the buffer into this many shards, spread over the devices."""

    def __post_init__(self) -> None:
        # Static fields key jit's cache, so 1e3 becomes 1000 and a list of sizes a tuple.
        for field in dataclasses.fields(self):
            if not field.metadata.get("pytree_node", True):
                kind, value = checks.declared_type(field), getattr(self, field.name)
                if kind is int:
                    value = checks.check_size(field.name, value, field.metadata.get("minimum", 1))
                elif kind == tuple[int, ...]:
                    value = checks.check_sizes(field.name, value)
                object.__setattr__(self, field.name, value)

    @property
    @abc.abstractmethod
    def steps_per_update(self) -> int:
        """The transitions that one `step` collects, over all environments."""

    @abc.abstractmethod
    def act(self, key: Array, state: Any, observations: Array, greedy: bool = True) -> Array:
        """Choose an action for each row of `observations`."""

    @abc.abstractmethod
    def initial_state(self, key: Array) -> Any:
        """What `init` compiles. The state needs a `key`, and `params`: all that is learned."""

    @abc.abstractmethod
    def update(self, state: Any, progress: Array) -> tuple[Any, Metrics]:
        """What `step` compiles. The metrics are scalars, and include "episode_return"."""

    @property
    def envs(self) -> VectorEnv:
        """The environments that the agent collects from."""
        return VectorEnv(self.env, self.num_envs)

    def check(self) -> None:
        """Raise `ValueError` if the environment is unsuitable or a concrete setting is bad."""
        check_environment(self.env)
        checks.check_number_fields(self, (), "to sweep a setting, build the agent under jax.vmap")
        checks.check_divides("num_shards", self.num_shards, self.num_envs)

    def check_run(self, total_steps: int) -> None:
        """Raise `ValueError` if a whole run of `total_steps` could learn nothing."""

    def check_observations(self, observations: Any) -> Array:
        """Return `observations` as an array, if it has exactly one batch axis."""
        rows = checks.view_array("observations", observations).shape[:1]
        shape = (*rows, *self.env.observation_space.shape)
        return checks.check_shape("observations", observations, shape)

    def scores(self, state: Any) -> Metrics:
        """Measures of a trained agent, besides its return, for a run's summary."""
        return {}

    def schedules(self) -> list[str]:
        """The settings that follow `progress`, and so tie a run to its length."""
        return ["anneal"] if getattr(self, "anneal", 0) else []

    def one_shard(self) -> Self:
        """The agent that each of the `num_shards` shards runs."""
        return self.replace(num_envs=self.num_envs // self.num_shards, num_shards=1)

    def shard_axes(self, state: Any) -> PyTree:
        """The state with 0 for each part that a shard has to itself, and None for the rest."""
        own = (VectorState, Buffer, RolloutBuffer)

        def axes(part: Any) -> PyTree:
            if isinstance(part, Normalizer):
                return part.replace(observations=None, returns=None, running_returns=0)
            return 0 if isinstance(part, own) else None

        return jax.tree.map(axes, state, is_leaf=lambda part: isinstance(part, (*own, Normalizer)))

    def init(self, key: Array) -> Any:
        """Return the state before any learning."""
        check_agent(self)
        return _init(self, key)

    def step(self, state: Any, progress: Any = 0.0) -> tuple[Any, Metrics]:
        """Collect and learn once. `progress` is the share of the run done, for schedules."""
        check_agent(self)
        check_state(state)
        checks.check_fraction(progress=progress)
        return _step(self, state, checks.as_arrays("progress", progress), is_debugging_nans())


def _as_float32(agent: Agent) -> Agent:
    """With x64 on, swept hyperparameters are float64, and would widen the parameters."""

    def narrow(leaf: Any) -> Any:
        leaf = jnp.asarray(leaf)
        return leaf.astype(jnp.float32) if leaf.dtype == jnp.float64 else leaf

    return jax.tree.map(narrow, agent.replace(env=None)).replace(env=agent.env)


@jax.jit
def _init(agent: Agent, key: Array) -> Any:
    agent = _as_float32(agent)
    return agent.initial_state(key) if agent.num_shards == 1 else sharded_initial_state(agent, key)


# `debug_nans` changes how a missing return is marked, so it keys the cache here and in `_train`.
@functools.partial(jax.jit, static_argnums=3)
def _step(agent: Agent, state: Any, progress: Array, debug_nans: bool) -> tuple[Any, Metrics]:
    update = type(agent).update if agent.num_shards == 1 else sharded_update
    return update(_as_float32(agent), state, jnp.asarray(progress, jnp.float32))


def check_agent(agent: Agent) -> None:
    """Check an argument that should be an agent, and the agent of each of its shards."""
    if not isinstance(agent, Agent):
        raise ValueError(f"agent: expected an Agent such as PPO(env), got {type(agent).__name__}")
    agent.check()
    if agent.num_shards > 1:
        try:
            agent.one_shard().check()
        except ValueError as error:
            raise ValueError(f"in each of the {agent.num_shards} shards, {error}") from None


def check_state(state: Any) -> None:
    """Raise `ValueError` unless `state` is that of one seed of an agent."""
    if not hasattr(state, "key"):
        raise ValueError(f"state: expected an agent's state, got {type(state).__name__}")
    if state.key.ndim > (state.key.dtype == jnp.uint32):  # A raw key has an axis of its own.
        raise ValueError(
            "state: expected one seed's, got a batch; index its leaves or use jax.vmap"
        )


def count_updates(agent: Agent, total_steps: int) -> int:
    """The number of whole updates that fit in `total_steps`, if the agent can learn in them."""
    total_steps = checks.check_size("total_steps", total_steps, high=2**62)
    checks.check_size("the steps of one update", agent.steps_per_update)
    if total_steps < agent.steps_per_update:
        raise ValueError(
            f"total_steps: expected at least the {agent.steps_per_update:,} steps of one update, "
            f"got {total_steps:,}"
        )
    num_updates = checks.check_size("the number of updates", total_steps // agent.steps_per_update)
    agent.check_run(num_updates * agent.steps_per_update)
    return num_updates


def run_update(agent: Agent, state: Any, index: Array, num_updates: Any) -> tuple[Any, Metrics]:
    """Make update number `index` of a run."""
    return agent.step(state, jnp.float32(index) / jnp.float32(num_updates))


def train(key: Array, agent: Agent, total_steps: int) -> tuple[Any, Metrics]:
    """Train for as many whole updates as fit in `total_steps`. Gives `(state, metrics)`.

    Each metric has one row per update. The function is pure: jit it with `total_steps` static,
    and vmap it over keys or over the agent's leaves.
    """
    check_agent(agent)
    return _train(key, agent, count_updates(agent, total_steps), is_debugging_nans())


@functools.partial(jax.jit, static_argnums=(2, 3))
def _train(key: Array, agent: Agent, num_updates: int, debug_nans: bool) -> tuple[Any, Metrics]:
    update = functools.partial(run_update, agent, num_updates=num_updates)
    return scan(update, agent.init(key), jnp.arange(num_updates, dtype=jnp.int32))


def evaluate(
    key: Array,
    agent: Agent,
    state: Any,
    num_episodes: int = 100,
    *,
    greedy: bool = True,
    step_limit: int | None = None,
) -> Array:
    """Return the total reward of each of `num_episodes` fresh episodes.

    An episode that outlasts `step_limit` counts with its reward so far. By default every episode
    is whole, except that an environment with no time limit, which might never end, gets 100,000.
    """
    check_agent(agent)
    check_state(state)
    if step_limit is None:
        step_limit = ENDLESS_STEPS if agent.env.time_limit is None else checks.MAX_SIZE
    envs = VectorEnv(agent.env, checks.check_size("num_episodes", num_episodes))
    return _evaluate(key, agent, state, envs, greedy, checks.check_size("step_limit", step_limit))


@functools.partial(jax.jit, static_argnums=4)
def _evaluate(
    key: Array, agent: Agent, state: Any, envs: VectorEnv, greedy: bool, step_limit: int
) -> Array:
    # Only each instance's first episode counts: taking the first to finish favours short ones.
    def step(carry: Any) -> Any:
        key, env_state, returns, running, steps = carry
        key, act_key, step_key = fast_split(key, 3)
        actions = agent.act(act_key, state, env_state.observation, greedy)
        env_state, transition = envs.step(step_key, env_state, actions)
        returns = jnp.where(running & transition.done, env_state.last_return, returns)
        return key, env_state, returns, running & ~transition.done, steps + 1

    key, reset_key = fast_split(key)
    returns, running = jnp.zeros(envs.num_envs, jnp.float32), jnp.ones(envs.num_envs, bool)
    carry = match_carry(step, (key, envs.reset(reset_key)[0], returns, running, jnp.int32(0)))
    _, env_state, returns, running, _ = lax.while_loop(
        lambda carry: carry[3].any() & (carry[4] < step_limit), step, carry
    )
    return jnp.where(running, env_state.episode.total_reward, returns)
