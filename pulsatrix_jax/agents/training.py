"""A whole run of one seed as a pure function."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from pulsatrix_jax.agents.base import Agent, State, check_agent
from pulsatrix_jax.core import checks
from pulsatrix_jax.core.loops import scan
from pulsatrix_jax.core.nans import is_debugging_nans
from pulsatrix_jax.core.types import Metrics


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


def run_update(
    agent: Agent, state: State, index: Array, num_updates: int | Array
) -> tuple[State, Metrics]:
    """Make update number `index` of a run."""
    return agent.step(state, jnp.float32(index) / jnp.float32(num_updates))


def train(key: Array, agent: Agent, total_steps: int) -> tuple[State, Metrics]:
    """Train for as many whole updates as fit in a number of steps.

    The function is pure: jit it with `total_steps` static, and vmap it over keys or over the
    agent's leaves.

    Args:
        key: A random key.
        agent: The agent, on an environment that JAX can trace.
        total_steps: Transitions, over all its environments.

    Returns:
        `(state, metrics)`. Each metric is `[num_updates]`.
    """
    check_agent(agent)
    return _train(key, agent, count_updates(agent, total_steps), is_debugging_nans())


@functools.partial(jax.jit, static_argnums=(2, 3))
def _train(key: Array, agent: Agent, num_updates: int, debug_nans: bool) -> tuple[State, Metrics]:
    update = functools.partial(run_update, agent, num_updates=num_updates)
    return scan(update, agent.init(key), jnp.arange(num_updates, dtype=jnp.int32))
