"""Deep Q-learning (Mnih et al. 2015) with double Q, n-step targets and prioritized replay."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

import pulsatrix_jax as pj
from pulsatrix_jax import checks
from pulsatrix_jax.agents.acting import action_masks
from pulsatrix_jax.agents.base import Metrics
from pulsatrix_jax.agents.networks import MLP, apply_network, computing_in, init_network
from pulsatrix_jax.agents.off_policy import OffPolicyAgent, OffPolicyState
from pulsatrix_jax.agents.optimizer import adam_state, adam_step


class DQN(OffPolicyAgent):
    """Double DQN for discrete and masked actions."""

    target_rate: float = 1.0
    """The share of the way that the target network moves to the online one after each update."""
    epsilon_start: float = 1.0
    """The chance of a random action at first."""
    epsilon_end: float = 0.05
    """The chance of a random action after `exploration_steps`."""
    exploration_steps: int = 10_000
    """The transitions over which epsilon falls."""
    huber_delta: float = 1.0
    """The error past which the loss is linear."""
    alpha: float = 0.6
    """With `prioritized`, the exponent of the priorities."""
    beta: float = 0.4
    """With `prioritized`, the exponent of the importance weights, which rises to 1."""
    prioritized: bool = struct.field(pytree_node=False, default=False)
    """Replay transitions in proportion to their last error."""
    compute_dtype: str = struct.field(pytree_node=False, default="float32", kw_only=True)
    """What the networks compute in: float32 or bfloat16. Parameters are always float32."""
    network: nn.Module | None = struct.field(pytree_node=False, default=None)
    """Maps `[n, ...]` observations to `[n, action_dim]` Q-values."""

    @property
    def q_network(self) -> nn.Module:
        """The given `network`, or the default."""
        default = MLP(self.env.action_dim, self.hidden_sizes, nn.relu, layer_norm=self.layer_norm)
        return computing_in(self.compute_dtype, self.network or default)

    def check(self) -> None:
        super().check()
        if not self.env.is_discrete:
            raise ValueError("env: DQN needs discrete actions; use SAC, PPO or IMPALA")
        checks.check_count(exploration_steps=self.exploration_steps)
        checks.check_threshold(huber_delta=self.huber_delta)
        checks.check_non_negative(alpha=self.alpha)
        checks.check_fraction(
            target_rate=self.target_rate,
            epsilon_start=self.epsilon_start,
            epsilon_end=self.epsilon_end,
            beta=self.beta,
        )

    def check_run(self, total_steps: int) -> None:
        super().check_run(total_steps)
        checks.check_positive(target_rate=self.target_rate)

    def schedules(self) -> list[str]:
        return super().schedules() + (["beta"] if self.prioritized and self.beta < 1 else [])

    def initial_state(self, key: Array) -> OffPolicyState:
        key, params_key, start_key = pj.fast_split(key, 3)
        env_state, buffer, normalizer = self.start(start_key)
        if self.prioritized:
            buffer = pj.Prioritized.over(buffer, self.alpha)
        params = init_network(
            self.q_network, params_key, normalizer.observation(env_state.observation)
        )
        return OffPolicyState(
            key, params, params, adam_state(params), buffer, normalizer, env_state, jnp.int32(0)
        )

    def q_values(
        self, params: optax.Params, normalizer: pj.Normalizer, observations: Array
    ) -> Array:
        """Each action's value at each row of raw `observations`."""
        inputs = normalizer.observation(observations)
        return apply_network(self.q_network, params, self.env.action_dim, inputs)

    def policy(self, state: OffPolicyState, observations: Array, epsilon: Any) -> pj.EpsilonGreedy:
        """The epsilon-greedy policy of the online network."""
        q_values = self.q_values(state.params, state.normalizer, observations)
        return pj.EpsilonGreedy(q_values, epsilon, action_masks(self.env, observations))

    def act(
        self, key: Array, state: OffPolicyState, observations: Array, greedy: bool = True
    ) -> Array:
        policy = self.policy(state, self.check_observations(observations), self.epsilon_end)
        return policy.mode() if greedy else policy.sample(key)

    def loss(
        self, params: optax.Params, state: OffPolicyState, batch: pj.NStepBatch, weights: Any
    ) -> tuple[Array, tuple[Array, Metrics]]:
        """The weighted double Q loss, then each transition's error and the metrics."""
        q_values = self.q_values(params, state.normalizer, batch.observation)
        losses, errors = pj.double_q_loss(
            q_values=q_values,
            actions=batch.action,
            rewards=state.normalizer.reward(batch.reward),
            discounts=batch.discount,
            next_q_values=self.q_values(
                state.target_params, state.normalizer, batch.next_observation
            ),
            next_online_q_values=self.q_values(
                state.params, state.normalizer, batch.next_observation
            ),
            next_action_mask=action_masks(self.env, batch.next_observation),
            huber_delta=self.huber_delta,
        )
        loss = (weights * losses).mean()
        return loss, (errors, {"q_loss": loss, "q_value": q_values.max(-1).mean()})

    def update(self, state: OffPolicyState, progress: Array) -> tuple[OffPolicyState, Metrics]:
        exploring = (
            1 - state.steps.astype(jnp.float32) / jnp.float32(self.exploration_steps)
        ).clip(0)
        epsilon = self.epsilon_end + exploring * (self.epsilon_start - self.epsilon_end)
        state = self.collect(state, functools.partial(self.policy, state, epsilon=epsilon))
        rate, beta = self.current_rate(state, progress), self.beta + progress * (1 - self.beta)

        def learn(state: OffPolicyState, _: Array) -> tuple[OffPolicyState, Metrics]:
            if self.prioritized:
                buffer = state.buffer.replace(alpha=jnp.float32(self.alpha))
                buffer, sample = buffer.sample(self.batch_size, beta)
                batch, weights = sample.batch, sample.weights
            else:
                (buffer, batch), weights = state.buffer.sample(self.batch_size), 1.0
            grads, (errors, metrics) = jax.grad(self.loss, has_aux=True)(
                state.params, state, batch, weights
            )
            if self.prioritized:
                buffer = buffer.update_priorities(sample.handles, abs(errors) + 1e-6)
            params, optimizer_state = adam_step(
                state.params, state.optimizer_state, grads, rate, self.max_grad_norm
            )
            return state.replace(
                params=params, optimizer_state=optimizer_state, buffer=buffer
            ), metrics

        state, metrics = pj.scan(learn, state, jnp.arange(self.num_gradient_steps))
        target = optax.incremental_update(state.params, state.target_params, self.target_rate)
        metrics = {"episode_return": state.env_state.mean_return, **jax.tree.map(jnp.mean, metrics)}
        return state.replace(target_params=target), metrics
