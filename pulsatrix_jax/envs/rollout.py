"""Collect a fixed number of steps from a `VectorEnv` in one compiled loop."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from pulsatrix_jax.core import checks, trees
from pulsatrix_jax.core.keys import fast_split
from pulsatrix_jax.core.loops import scan
from pulsatrix_jax.core.transition import Transition
from pulsatrix_jax.core.types import PyTree
from pulsatrix_jax.envs.vector import VectorEnv, VectorState

# Randomness is drawn ahead of the loop, but only this many numbers of it at a time.
CHUNK_NUMBERS = 2**20
CPU_WIDE_NUMBERS = 2**12  # A step with more is better off drawing its own, while they are in cache.
ACCELERATOR_UNROLL = 4  # More runs faster, but compile time grows faster still.


def rollout(
    key: Array,
    envs: VectorEnv,
    state: VectorState,
    policy: Callable[[Any, Array], tuple[Any, PyTree]],
    num_steps: int,
    *,
    noise: Callable[[Array], PyTree] | None = None,
    unroll: int | None = None,
) -> tuple[VectorState, Transition, PyTree]:
    """Run `policy(key, observations) -> (actions, extras)` for `num_steps` steps.

    Gives `(state, transitions, extras)`, with leaves `[num_steps, num_envs, ...]`. Every row is a
    real step. With `noise`, the policy gets `noise(key)` in place of its key, drawn outside the
    loop. `unroll` defaults to 1 on CPU and 4 elsewhere.
    """

    def forgetful(key: Any, observations: Array, memory: None, starts: Array) -> Any:
        return *checks.check_outputs(
            "policy", policy(key, observations), "actions", "extras"
        ), memory

    state, _, transitions, extras = recurrent_rollout(
        key, envs, state, forgetful, None, num_steps, noise=noise, unroll=unroll
    )
    return state, transitions, extras


def recurrent_rollout(
    key: Array,
    envs: VectorEnv,
    state: VectorState,
    policy: Callable[[Any, Array, PyTree, Array], tuple[Any, PyTree, PyTree]],
    memory: PyTree,
    num_steps: int,
    *,
    noise: Callable[[Array], PyTree] | None = None,
    unroll: int | None = None,
) -> tuple[VectorState, PyTree, Transition, PyTree]:
    """`rollout` for `policy(key, observations, memory, starts) -> (actions, extras, memory)`.

    `starts` marks the observations that begin an episode, where the policy should clear its
    memory. Gives `(state, memory, transitions, extras)`.
    """
    num_steps = checks.check_size("num_steps", num_steps)
    if not isinstance(envs, VectorEnv):
        raise ValueError(f"envs: expected a VectorEnv(env, num_envs), got {type(envs).__name__}")
    envs.check_state(state)
    memory = checks.as_arrays("memory", memory)
    on_cpu = jax.default_backend() == "cpu"
    if unroll is None:
        unroll = 1 if on_cpu else ACCELERATOR_UNROLL

    def draw(key: Array) -> PyTree:
        policy_key, env_key = fast_split(key)
        return policy_key if noise is None else noise(policy_key), envs.draw_noise(env_key)

    def step(carry: PyTree, drawn: PyTree) -> tuple[PyTree, PyTree]:
        (state, memory), (policy_noise, env_noise) = carry, drawn
        outputs = policy(policy_noise, state.observation, memory, state.starts)
        actions, extras, memory = checks.check_outputs(
            "policy", outputs, "actions", "extras", "memory"
        )
        state, transition = envs.advance(env_noise, state, *envs.check_actions(state, actions))
        return (state, memory), (transition, extras)

    def run_chunk(carry: PyTree, keys: Array) -> tuple[PyTree, PyTree]:
        return scan(step, carry, jax.vmap(draw)(keys), unroll=unroll)

    keys = fast_split(key, num_steps)
    numbers = sum(x.size for x in jax.tree.leaves(state.episode))
    chunk = 1 if on_cpu and numbers > CPU_WIDE_NUMBERS else _chunk_length(num_steps, numbers)
    if chunk == 1:
        (state, memory), outputs = scan(lambda c, key: step(c, draw(key)), (state, memory), keys)
    elif chunk == num_steps:
        (state, memory), outputs = run_chunk((state, memory), keys)
    else:
        (state, memory), outputs = scan(run_chunk, (state, memory), keys.reshape(-1, chunk))
        outputs = trees.merge_leading_axes(outputs)
    return state, memory, *outputs


def _chunk_length(num_steps: int, numbers_per_step: int) -> int:
    """The longest chunk that fits the budget and divides the rollout evenly."""
    small = [n for n in range(1, math.isqrt(num_steps) + 1) if num_steps % n == 0]
    divisors = small + [num_steps // n for n in small]
    return max(n for n in divisors if n == 1 or n * numbers_per_step <= CHUNK_NUMBERS)
