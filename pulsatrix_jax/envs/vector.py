"""Many instances of an environment, stepped together and reset as their episodes end."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pulsatrix_jax.core import checks, trees
from pulsatrix_jax.core.keys import fast_split
from pulsatrix_jax.core.nans import mean_if_any
from pulsatrix_jax.core.spaces import Space
from pulsatrix_jax.core.transition import Transition
from pulsatrix_jax.envs.base import Environment, check_environment, draw_physics
from pulsatrix_jax.envs.episode import (
    Episode,
    advance_episode,
    check_actions,
    observe_physics,
    start_episode,
    start_episode_at,
)


class VectorState(struct.PyTreeNode):
    """The state of a `VectorEnv`. Every leaf has `num_envs` rows.

    `observation` is what to act on next. `last_return` and `last_length` describe each instance's
    latest finished episode, and are 0 until one has finished.
    """

    episode: Episode
    observation: Array
    last_return: Array
    last_length: Array

    @property
    def starts(self) -> Array:
        """Which observations are the first of their episode."""
        return self.episode.length == 0

    @property
    def mean_return(self) -> Array:
        """The mean `last_return` of the instances that have one.

        While none has, it is NaN, or -inf under `jax_debug_nans`.
        """
        return mean_if_any(self.last_return.sum(-1), (self.last_length > 0).sum(-1))


class StepNoise(struct.PyTreeNode):
    """All the randomness of one step, which a rollout draws ahead of its loop."""

    dynamics_keys: Array
    fresh: Episode | Array
    """A start for each instance, or if starts are costly, the key to draw them from."""


class VectorEnv(struct.PyTreeNode):
    """`num_envs` instances of `env`. A step that ends an episode also starts the next one.

    With `batched=True`, every leaf of `env` has `num_envs` rows: one set of physics per instance.
    """

    env: Environment
    num_envs: int = struct.field(pytree_node=False)
    batched: bool = struct.field(pytree_node=False, default=False)

    def __post_init__(self) -> None:
        checks.normalize_sizes(self, "num_envs")

    @property
    def observation_space(self) -> Space:
        """The space of one instance's observation. If `batched`, bounds may have a row for each."""
        return self.env.observation_space

    @property
    def action_space(self) -> Space:
        """The space of one instance's action. If `batched`, bounds may have a row for each."""
        return self.env.action_space

    @property
    def observation_dim(self) -> int:
        """As for one instance."""
        return self.env.observation_dim

    @property
    def action_dim(self) -> int:
        """As for one instance."""
        return self.env.action_dim

    @property
    def is_discrete(self) -> bool:
        """As for one instance."""
        return self.env.is_discrete

    def valid_actions_mask(self, observations: Array) -> Array | None:
        """Return the allowed actions as `[num_envs, action_dim]`, or None if all are allowed."""
        return (
            _masks(self, checks.as_array("observations", observations))
            if self.env.has_mask
            else None
        )

    def reset(self, key: Array) -> tuple[VectorState, Array]:
        """Start an episode in every instance. Gives `(state, observations)`."""
        self._check()
        return _reset(self, key)

    def reset_to(self, initial_states: Any) -> tuple[VectorState, Array]:
        """Start every instance in a given state. Later episodes start at random."""
        self._check()
        shape = (self.num_envs, *self.observation_space.shape)
        initial_states = checks.check_shape("initial_states", initial_states, shape)
        self.env.check_initial_states(initial_states)
        return _reset_to(self, initial_states)

    def step(self, key: Array, state: VectorState, actions: Any) -> tuple[VectorState, Transition]:
        """Take one action in every instance. Act next on the new `state.observation`."""
        self.check_state(state)
        return _step(self, key, state, *self.check_actions(state, actions))

    def render(self, state: VectorState, index: int | None = None) -> Array:
        """Draw every instance, as uint8 `[num_envs, height, width, 3]`, or only number `index`."""
        self.check_state(state)
        if index is None:
            return self._map(draw_physics, state.episode.physics)
        index = checks.check_size("index", index, low=0, high=self.num_envs - 1)
        rows = (self.env if self.batched else None, state.episode.physics)
        env, physics = jax.tree.map(lambda x: x[index], rows)
        return draw_physics(env if self.batched else self.env, physics)

    def check_state(self, state: VectorState) -> None:
        """Raise `ValueError` unless `state` is a state of this many instances."""
        if not isinstance(state, VectorState):
            raise ValueError(f"state: expected a VectorState, got {type(state).__name__}")
        checks.check_shape("state.last_return", state.last_return, (self.num_envs,))

    def check_actions(self, state: VectorState, actions: Any) -> tuple[Any, Any]:
        """Return the actions as an array, and which of them are valid."""
        mask = None
        if self.env.has_mask:
            with checks.evaluate_if_concrete(self, state.observation):
                mask = self.valid_actions_mask(state.observation)
        return check_actions(self.env, actions, mask, (self.num_envs,))

    def draw_noise(self, key: Array) -> StepNoise:
        """The first half of `step`: its randomness, which does not depend on the state."""
        dynamics_key, start_key = fast_split(key)
        fresh = start_key if self.env.has_costly_start else self._start(start_key)
        return StepNoise(fast_split(dynamics_key, self.num_envs), fresh)

    def advance(
        self, noise: StepNoise, state: VectorState, actions: Array, valid: Array
    ) -> tuple[VectorState, Transition]:
        """The second half of `step`, given the outputs of `draw_noise` and `check_actions`."""
        ended, result = self._map(
            advance_episode, noise.dynamics_keys, state.episode, actions, valid
        )
        fresh = noise.fresh
        if not isinstance(fresh, Episode):
            fresh = lax.cond(_any_under_vmap(result.done), self._start, lambda _: ended, fresh)
        episode = trees.where(result.done, fresh, ended)
        transition = Transition(
            observation=state.observation,
            action=self._as_recorded(actions, valid),
            reward=result.reward,
            next_observation=result.observation,
            terminated=result.terminated,
            truncated=result.truncated,
        )
        state = VectorState(
            episode=episode,
            observation=self._map(observe_physics, episode.physics),
            last_return=jnp.where(result.done, ended.total_reward, state.last_return),
            last_length=jnp.where(result.done, ended.length, state.last_length),
        )
        return state, transition

    def _as_recorded(self, actions: Array, valid: Array) -> Array:
        """The policy's own actions; discrete ones as int32, so that any form fits a buffer."""
        return jnp.where(valid, actions.astype(jnp.int32), -1) if self.is_discrete else actions

    def _map(self, function: Callable[..., Any], *arguments: Any) -> Any:
        in_axes = (0 if self.batched else None, *[0] * len(arguments))
        return jax.vmap(function, in_axes)(self.env, *arguments)

    def _start(self, key: Array) -> Episode:
        return self._map(start_episode, fast_split(key, self.num_envs))

    def _first_state(self, episode: Episode) -> tuple[VectorState, Array]:
        observations = self._map(observe_physics, episode.physics)
        return VectorState(
            episode, observations, episode.total_reward, episode.length
        ), observations

    def _check(self) -> None:
        check_environment(self.env, (self.num_envs,) if self.batched else ())


@jax.custom_batching.custom_vmap
def _any_under_vmap(flags: Array) -> Array:
    """`any`, over vmapped axes too: on a flag that is vmapped, a `cond` runs both branches."""
    return flags.any()


_any_under_vmap.def_vmap(lambda size, batched, flags: (_any_under_vmap(flags), False))


@jax.jit
def _masks(envs: VectorEnv, observations: Array) -> Array:
    return envs._map(type(envs.env).valid_actions_mask, observations)


@jax.jit
def _reset(envs: VectorEnv, key: Array) -> tuple[VectorState, Array]:
    return envs._first_state(envs._start(key))


@jax.jit
def _reset_to(envs: VectorEnv, initial_states: Array) -> tuple[VectorState, Array]:
    return envs._first_state(envs._map(start_episode_at, initial_states))


@jax.jit
def _step(
    envs: VectorEnv, key: Array, state: VectorState, actions: Array, valid: Array
) -> tuple[VectorState, Transition]:
    return envs.advance(envs.draw_noise(key), state, actions, valid)
