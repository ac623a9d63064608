"""The compiled calls behind the exported environments.

A call from Python costs microseconds for each array that crosses. So an environment's fields are
compiled in, the state stays on the device, and a step's results come back as two arrays.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.vector import AutoresetMode
from jax import Array

from pulsatrix_jax.core import trees
from pulsatrix_jax.core.tuning.random import fast_split
from pulsatrix_jax.core.types import Metrics, PyTree
from pulsatrix_jax.envs.base import Environment, EnvState
from pulsatrix_jax.envs.episode import StepResult, is_truncated, measure_physics, observe_physics

# The columns of a report's signals. The action mask, if there is one, follows them.
REWARD, TERMINATED, TRUNCATED, MASK = 0, 1, 2, slice(3, None)

Report = tuple[PyTree, Array, Metrics]


class Carry(NamedTuple):
    """What stays on the device. Each instance's key is held as its words, which dispatch faster."""

    words: Array
    state: EnvState
    envs: Environment | None = None
    """A row of fields for each instance, once they differ from those compiled in."""


class CompiledSteps:
    """Resets and steps for `num_envs` instances of `env`, or for one alone if that is None.

    Each gives the new `Carry` and a report: `(observations, signals, measures)`. Build it
    with `compiled_steps`.
    """

    def __init__(self, env: Environment, num_envs: int | None, mode: AutoresetMode) -> None:
        self.env, self.num_envs, self.mode = env, num_envs, mode
        self.reset, self.reset_some, self.step = (
            jax.jit(one if num_envs is None else jax.vmap(one))
            for one in (self._reset, self._reset_some, self._step)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return compiled_steps, (self.env, self.num_envs, self.mode)

    def _reset(
        self, words: Array, initial_state: PyTree, own: Environment | None = None
    ) -> tuple[Carry, Report]:
        env, (words, key) = own or self.env, _split(words)
        state, _ = env.reset(key) if initial_state is None else env.reset_to(initial_state)
        return Carry(words, state, own), _report(env, state)

    def _reset_some(self, fresh: Carry, carry: Carry, chosen: Array) -> tuple[Carry, Report]:
        carry = trees.where(chosen, fresh, carry)
        return carry, _report(carry.envs or self.env, carry.state)

    def _step(self, carry: Carry, action: PyTree) -> tuple[Carry, Report, Report | None]:
        """The second report is that of the new episode, in same-step mode."""
        env, (words, key) = carry.envs or self.env, _split(carry.words)
        state, result = env.step(key, carry.state, action)
        if self.mode == AutoresetMode.DISABLED:
            return Carry(words, state, carry.envs), _report(env, state, result), None
        fresh, _ = self._reset(words, None, carry.envs)
        if self.mode == AutoresetMode.SAME_STEP:
            following = trees.where(result.done, fresh.state, state)
            reports = _report(env, state, result), _report(env, following)
            return fresh._replace(state=following), *reports
        ended = carry.state.terminated | is_truncated(env, carry.state.episode)
        state = trees.where(ended, fresh.state, state)
        result = trees.where(ended, jax.tree.map(jnp.zeros_like, result), result)
        return fresh._replace(state=state), _report(env, state, result), None


def _report(env: Environment, state: EnvState, result: StepResult | None = None) -> Report:
    observation = observe_physics(env, state.episode.physics)
    values = (result.reward, result.terminated, result.truncated) if result else (0, 0, 0)
    parts = [jnp.stack([jnp.float32(value) for value in values])]
    if env.has_mask:
        parts.append(jnp.float32(env.valid_actions_mask(observation)))
    return observation, jnp.concatenate(parts), measure_physics(env, state.episode.physics)


def _split(words: Array) -> tuple[Array, Array]:
    key, subkey = fast_split(jax.random.wrap_key_data(words, impl="threefry2x32"))
    return jax.random.key_data(key), subkey


class _ByValue:
    """An environment as a key for a cache."""

    def __init__(self, env: Environment) -> None:
        leaves, structure = jax.tree.flatten(env)
        self.env = env
        self.value = structure, *((x.dtype, x.shape, x.tobytes()) for x in map(np.asarray, leaves))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByValue) and self.value == other.value

    def __hash__(self) -> int:
        return hash(self.value)


@functools.lru_cache(maxsize=64)
def _cached(env: _ByValue, num_envs: int | None, mode: AutoresetMode) -> CompiledSteps:
    return CompiledSteps(env.env, num_envs, mode)


def compiled_steps(env: Environment, num_envs: int | None, mode: AutoresetMode) -> CompiledSteps:
    """The `CompiledSteps` of these arguments. Equal environments share them."""
    return _cached(_ByValue(env), num_envs, mode)
