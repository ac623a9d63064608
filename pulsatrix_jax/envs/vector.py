"""Many instances of an environment, stepped together and reset as their episodes end."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike

from pulsatrix_jax.core import checks, trees
from pulsatrix_jax.core.nans import mean_if_any
from pulsatrix_jax.core.spaces import Space
from pulsatrix_jax.core.transition import Transition
from pulsatrix_jax.core.tuning.fusion import any_under_vmap
from pulsatrix_jax.core.tuning.random import fast_split
from pulsatrix_jax.core.types import Metrics, PyTree
from pulsatrix_jax.envs.base import Environment, check_fields, render_physics
from pulsatrix_jax.envs.episode import (
    Episode,
    advance_episode,
    check_actions,
    measure_physics,
    observe_physics,
    start_episode,
    start_episode_at,
)


class VectorState(struct.PyTreeNode):
    """The state of a `VectorEnv`. Every leaf has `num_envs` rows.

    Attributes:
        episode: The episodes in progress.
        observation: What to act on next.
        last_return: The return of each instance's latest finished episode; 0 before the first.
        last_length: Its length, likewise.
        last_measures: The environment's `measures` at its end, likewise.
    """

    episode: Episode
    observation: PyTree
    last_return: Array
    last_length: Array
    last_measures: Metrics = struct.field(default_factory=dict)

    @property
    def starts(self) -> Array:
        """Which observations are the first of their episode."""
        return self.episode.length == 0

    @property
    def mean_return(self) -> Array:
        """The mean `last_return` of the instances that have one.

        While none has, it is NaN, or -inf under `jax_debug_nans`.
        """
        return self.metrics["episode_return"]

    @property
    def metrics(self) -> Metrics:
        """`mean_return` as "episode_return", and the like mean of each measure as "env/NAME"."""
        count = (self.last_length > 0).sum(-1)
        latest = episode_metrics(self.last_return, self.last_measures)
        return {name: mean_if_any(values.sum(-1), count) for name, values in latest.items()}

    def shard_axes(self) -> int:
        """Say how the state is sharded.

        Returns:
            0: each shard has environments of its own.
        """
        return 0


def episode_metrics(returns: Any, measures: dict[str, Any]) -> dict[str, Any]:
    """Give episodes' returns and measures the names that they have in a run."""
    return {"episode_return": returns} | {f"env/{name}": x for name, x in measures.items()}


class StepNoise(struct.PyTreeNode):
    """All the randomness of one step, which a rollout draws ahead of its loop."""

    dynamics_keys: Array
    fresh: Episode | Array
    """A start for each instance, or if starts are costly, the key to draw them from."""


class VectorEnv(struct.PyTreeNode):
    """Instances of an environment. A step that ends an episode also starts the next one.

    Args:
        env: The environment.
        num_envs: The number of instances.
        batched: Whether every leaf of `env` has `num_envs` rows: one set of physics per instance.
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

    def valid_actions_mask(self, observations: PyTree) -> Array | None:
        """Say which actions are allowed.

        Args:
            observations: With leaves `[num_envs, ...]`.

        Returns:
            Bools `[num_envs, action_dim]`, or None if all always are.
        """
        if not self.env.has_mask:
            return None
        space = self.observation_space
        return _masks(self, space.check_batch("observations", observations))

    def reset(self, key: Array) -> tuple[VectorState, PyTree]:
        """Start an episode in every instance.

        Args:
            key: A random key.

        Returns:
            `(state, observations)`, with leaves `[num_envs, ...]`.
        """
        self._check()
        return _reset(self, key)

    def reset_to(self, initial_states: PyTree) -> tuple[VectorState, PyTree]:
        """Start every instance in a given state. Later episodes start at random.

        Args:
            initial_states: Shaped as observations, with leaves `[num_envs, ...]`.

        Returns:
            `(state, observations)`.
        """
        self._check()
        rows = (self.num_envs,)
        initial_states = self.observation_space.check_shape("initial_states", initial_states, rows)
        self.env.check_initial_states(initial_states)
        return _reset_to(self, initial_states)

    def step(
        self, key: Array, state: VectorState, actions: PyTree
    ) -> tuple[VectorState, Transition]:
        """Take one action in every instance.

        Args:
            key: A random key.
            state: From `reset` or the last step.
            actions: With leaves `[num_envs, ...]`.

        Returns:
            `(state, transition)`, with leaves `[num_envs, ...]`. Act next on `state.observation`.
        """
        self.check_state(state)
        return _step(self, key, state, *self.check_actions(state, actions))

    def render(self, state: VectorState, index: int | None = None) -> Array:
        """Make pictures of the instances.

        Args:
            state: From `reset` or `step`.
            index: The one instance to show, or None for all.

        Returns:
            uint8 images `[num_envs, height, width, 3]`, or one `[height, width, 3]`.
        """
        self.check_state(state)
        if index is None:
            return self._map(render_physics, state.episode.physics)
        index = checks.check_size("index", index, low=0, high=self.num_envs - 1)
        rows = (self.env if self.batched else None, state.episode.physics)
        env, physics = jax.tree.map(lambda x: x[index], rows)
        return render_physics(env if self.batched else self.env, physics)

    def measures(self, state: VectorState) -> Metrics:
        """Measure the episodes in progress.

        Args:
            state: From `reset` or `step`.

        Returns:
            The environment's `measures`, each float32 `[num_envs]`.
        """
        return self._measure(state.episode)

    def check_state(self, state: VectorState) -> None:
        """Raise `ValueError` unless a state is one of this many instances.

        Args:
            state: The state.
        """
        if not isinstance(state, VectorState):
            raise ValueError(f"state: expected a VectorState, got {type(state).__name__}")
        checks.check_shape("state.last_return", state.last_return, (self.num_envs,))

    def check_actions(self, state: VectorState, actions: PyTree) -> tuple[PyTree, ArrayLike]:
        """Check actions against the space and any mask.

        Args:
            state: The state in which they are taken.
            actions: With leaves `[num_envs, ...]`.

        Returns:
            `(actions, valid)`: the actions with array leaves, and bools `[num_envs]`.
        """
        mask = None
        if self.env.has_mask:
            with checks.evaluate_if_concrete(self, state.observation):
                mask = self.valid_actions_mask(state.observation)
        return check_actions(self.env, actions, mask, (self.num_envs,))

    def draw_noise(self, key: Array) -> StepNoise:
        """The first half of `step`: sample its randomness, which does not depend on the state.

        Args:
            key: A random key.

        Returns:
            The `noise` of `advance`.
        """
        dynamics_key, start_key = fast_split(key)
        fresh = start_key if self.env.has_costly_start else self._start(start_key)
        return StepNoise(fast_split(dynamics_key, self.num_envs), fresh)

    def advance(
        self, noise: StepNoise, state: VectorState, actions: PyTree, valid: ArrayLike
    ) -> tuple[VectorState, Transition]:
        """The second half of `step`.

        Args:
            noise: From `draw_noise`.
            state: The state before the step.
            actions: From `check_actions`.
            valid: From `check_actions`.

        Returns:
            `(state, transition)`.
        """
        ended, result = self._map(
            advance_episode, noise.dynamics_keys, state.episode, actions, valid
        )
        fresh = noise.fresh
        if not isinstance(fresh, Episode):
            fresh = lax.cond(any_under_vmap(result.done), self._start, lambda _: ended, fresh)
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
            last_measures=trees.where(result.done, self._measure(ended), state.last_measures),
        )
        return state, transition

    def _as_recorded(self, actions: PyTree, valid: ArrayLike) -> PyTree:
        """The policy's own actions; discrete ones as int32, so that any form fits a buffer."""
        return self.action_space.map(
            lambda _, part, x: (
                trees.where(valid, x.astype(jnp.int32), jnp.full(x.shape, -1, jnp.int32))
                if part.choices
                else x
            ),
            actions,
        )

    def _map(self, function: Callable[..., Any], *arguments: Any) -> Any:
        in_axes = (0 if self.batched else None, *[0] * len(arguments))
        return jax.vmap(function, in_axes)(self.env, *arguments)

    def _start(self, key: Array) -> Episode:
        return self._map(start_episode, fast_split(key, self.num_envs))

    def _first_state(self, episode: Episode) -> tuple[VectorState, PyTree]:
        observations = self._map(observe_physics, episode.physics)
        none = jax.tree.map(jnp.zeros_like, self._measure(episode))
        state = VectorState(episode, observations, episode.total_reward, episode.length, none)
        return state, observations

    def _measure(self, episode: Episode) -> Metrics:
        return self._map(measure_physics, episode.physics)

    def _check(self) -> None:
        check_fields(self.env, (self.num_envs,) if self.batched else ())


@jax.jit
def _masks(envs: VectorEnv, observations: Array) -> Array:
    return envs._map(type(envs.env).valid_actions_mask, observations)


@jax.jit
def _reset(envs: VectorEnv, key: Array) -> tuple[VectorState, PyTree]:
    return envs._first_state(envs._start(key))


@jax.jit
def _reset_to(envs: VectorEnv, initial_states: Array) -> tuple[VectorState, PyTree]:
    return envs._first_state(envs._map(start_episode_at, initial_states))


@jax.jit
def _step(
    envs: VectorEnv, key: Array, state: VectorState, actions: PyTree, valid: ArrayLike
) -> tuple[VectorState, Transition]:
    return envs.advance(envs.draw_noise(key), state, actions, valid)
