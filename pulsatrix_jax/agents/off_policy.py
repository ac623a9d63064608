"""The part of DQN and SAC that is not mathematics: collecting steps into n-step replay."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

import pulsatrix_jax as pj
from pulsatrix_jax import checks
from pulsatrix_jax.agents.acting import sample_rollout
from pulsatrix_jax.agents.base import Agent
from pulsatrix_jax.core import trees
from pulsatrix_jax.core.counters import saturating_add


class OffPolicyState(struct.PyTreeNode):
    """All that changes as DQN or SAC learns."""

    key: Array
    params: optax.Params
    target_params: optax.Params
    optimizer_state: optax.OptState
    buffer: Any
    normalizer: pj.Normalizer
    env_state: pj.VectorState
    steps: Array
    """The transitions collected so far. The count stops at 2**31 - 1."""


class OffPolicyAgent(Agent):
    """An agent whose update is a short rollout, then gradient steps on replayed transitions."""

    learning_rate: float = 1e-3
    """Adam's step size."""
    gamma: float = 0.99
    """The discount."""
    max_grad_norm: float = 10.0
    """Gradients are scaled down to this global norm."""
    anneal: float = 0.0
    """The share of the learning rate that is gone, linearly, by the end of the run."""
    learning_starts: int = 1000
    """The parameters stay as they are until this many transitions are collected."""
    num_envs: int = struct.field(pytree_node=False, default=4, kw_only=True)
    """Environments that are stepped together."""
    num_steps: int = struct.field(pytree_node=False, default=16)
    """Steps of each environment per update."""
    num_gradient_steps: int = struct.field(pytree_node=False, default=32)
    """Gradient steps per update."""
    batch_size: int = struct.field(pytree_node=False, default=64)
    """Transitions per gradient step."""
    capacity: int = struct.field(pytree_node=False, default=100_000)
    """Transitions kept for replay; rounded up to a multiple of `num_envs`."""
    n_step: int = struct.field(pytree_node=False, default=1)
    """Rewards in each target before it bootstraps."""
    hold_noise: bool = struct.field(pytree_node=False, default=False)
    """Keep the exploration noise fixed for `num_steps` steps, for tasks that need a long push."""
    hidden_sizes: tuple[int, ...] = struct.field(pytree_node=False, default=(64, 64))
    """The layers of the default networks."""
    layer_norm: bool = struct.field(pytree_node=False, default=False)
    """Normalise the hidden layers of the default Q-network."""
    normalize_observations: bool = struct.field(pytree_node=False, default=False)
    """Feed the networks observations of running mean 0 and variance 1."""
    normalize_rewards: bool = struct.field(pytree_node=False, default=False)
    """Divide rewards by the running spread of the return."""

    @property
    def steps_per_update(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def view(self) -> pj.NStep:
        """What the buffer makes of the steps that it samples."""
        return pj.NStep(self.n_step, self.gamma)

    def check(self) -> None:
        super().check()
        checks.check_fraction(gamma=self.gamma, anneal=self.anneal)
        checks.check_threshold(max_grad_norm=self.max_grad_norm)
        checks.check_non_negative(
            learning_rate=self.learning_rate, learning_starts=self.learning_starts
        )
        checks.check_size("batch_size", self.batch_size, high=self.capacity)
        checks.check_size("n_step", self.n_step, high=self._whole_capacity // self.num_envs)
        checks.check_divides("num_shards", self.num_shards, self.batch_size)

    def check_run(self, total_steps: int) -> None:
        checks.check_positive(learning_rate=self.learning_rate)
        if checks.is_concrete(self.learning_starts):
            most = min(total_steps, checks.MAX_SIZE)
            expected = f"at most the run's {most:,} steps, or nothing is learned"
            checks.require("learning_starts", expected, lambda x: x <= most, self.learning_starts)

    def one_shard(self) -> Self:
        return (
            super()
            .one_shard()
            .replace(
                batch_size=self.batch_size // self.num_shards,
                capacity=self._whole_capacity // self.num_shards,
            )
        )

    def start(self, key: Array) -> tuple[pj.VectorState, Any, pj.Normalizer]:
        """Return fresh environments, an empty buffer and an empty normaliser."""
        reset_key, buffer_key = pj.fast_split(key)
        buffer = pj.TrajectoryBuffer.like(
            self.envs.env.example_transition(),
            capacity=self._whole_capacity,
            num_envs=self.num_envs,
            view=self.view,
            seed=jax.random.bits(pj.fast_key(buffer_key), dtype=jnp.uint32),
        )
        normalizer = pj.Normalizer.create(
            self.envs, self.normalize_observations, self.normalize_rewards
        )
        return self.envs.reset(reset_key)[0], buffer, normalizer

    def collect(
        self, state: OffPolicyState, policy: Callable[[Array], pj.Distribution]
    ) -> OffPolicyState:
        """Act on samples of `policy` for `num_steps` steps, and store them."""
        key, rollout_key = pj.fast_split(state.key)
        env_state, steps = sample_rollout(
            rollout_key, self.envs, state.env_state, policy, self.num_steps, self.hold_noise
        )
        count = saturating_add(state.steps, self.steps_per_update * pj.shard_count())
        buffer = self._with_current_settings(state.buffer).add(steps)
        normalizer = state.normalizer.update(steps, self.gamma)
        return state.replace(
            key=key, buffer=buffer, normalizer=normalizer, env_state=env_state, steps=count
        )

    def _with_current_settings(self, buffer: Any) -> Any:
        """The buffer has its own copy of gamma, which a schedule or a sweep may have changed."""
        if isinstance(buffer, pj.Prioritized):
            return buffer.replace(buffer=self._with_current_settings(buffer.buffer))
        if (buffer.view.n, buffer.capacity) != (self.n_step, self._whole_capacity):
            raise ValueError("state: it was made with another n_step or capacity; call init again")
        return buffer.replace(view=trees.cast_like(self.view, buffer.view))

    @property
    def _whole_capacity(self) -> int:
        return self.capacity + -self.capacity % self.num_envs

    def current_rate(self, state: OffPolicyState, progress: Array) -> Array:
        """The annealed learning rate, or 0 until `learning_starts`."""
        # Skipping the gradient steps by `lax.cond` would copy the whole buffer under vmap.
        rate = (1 - self.anneal * progress) * self.learning_rate
        return jnp.where(
            state.steps >= jnp.asarray(self.learning_starts).astype(jnp.int32), rate, 0
        )
