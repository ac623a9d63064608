"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018)."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

import pulsatrix_jax as pj
from pulsatrix_jax import checks
from pulsatrix_jax.agents.base import Metrics
from pulsatrix_jax.agents.networks import MLP, apply_network, computing_in, init_network
from pulsatrix_jax.agents.off_policy import OffPolicyAgent, OffPolicyState
from pulsatrix_jax.agents.optimizer import adam_state, adam_step


class SAC(OffPolicyAgent):
    """SAC with two critics, for bounded continuous actions, which it rescales to [-1, 1]."""

    target_rate: float = 0.005
    """The share of the way that the target critics move after each gradient step."""
    initial_temperature: float = 1.0
    """The weight of entropy at first."""
    target_entropy: float = -1.0
    """The entropy, per number in an action, that the temperature steers towards."""
    compute_dtype: str = struct.field(pytree_node=False, default="float32", kw_only=True)
    """What the networks compute in: float32 or bfloat16. Parameters are always float32."""
    actor: nn.Module | None = struct.field(pytree_node=False, default=None)
    """Maps `[n, ...]` observations to `[n, 2 * action_dim]`: the means, then the log stds."""
    critic: nn.Module | None = struct.field(pytree_node=False, default=None)
    """Maps `[n, ...]` observations and `[n, action_dim]` actions to `[n]` or `[n, 1]` values."""

    @property
    def envs(self) -> pj.VectorEnv:
        return pj.VectorEnv(pj.RescaleAction(self.env), self.num_envs)

    @property
    def view(self) -> pj.NStep:
        return pj.NStepPath(self.n_step, self.gamma) if self.n_step > 1 else super().view

    @property
    def actor_network(self) -> nn.Module:
        """The given `actor`, or the default."""
        default = MLP(2 * self.env.action_dim, self.hidden_sizes, nn.relu, 0.01)
        return computing_in(self.compute_dtype, self.actor or default)

    @property
    def critic_network(self) -> nn.Module:
        """The given `critic`, or the default."""
        default = MLP(1, self.hidden_sizes, nn.relu, layer_norm=self.layer_norm)
        return computing_in(self.compute_dtype, self.critic or default)

    def check(self) -> None:
        super().check()
        if len(self.env.action_space.shape) != 1:
            raise ValueError("env: SAC needs a flat vector of continuous actions; use PPO or DQN")
        self.envs.env.check_parameters()
        checks.check_fraction(target_rate=self.target_rate)
        checks.check_positive(initial_temperature=self.initial_temperature)
        checks.check_finite(target_entropy=self.target_entropy)

    def check_run(self, total_steps: int) -> None:
        super().check_run(total_steps)
        checks.check_positive(target_rate=self.target_rate)

    def initial_state(self, key: Array) -> OffPolicyState:
        key, actor_key, start_key, *critic_keys = pj.fast_split(key, 5)
        env_state, buffer, normalizer = self.start(start_key)
        inputs = normalizer.observation(env_state.observation)
        actions = jnp.zeros((self.num_envs, self.env.action_dim), jnp.float32)
        critics = [init_network(self.critic_network, k, inputs, actions) for k in critic_keys]
        params = {
            "actor": init_network(self.actor_network, actor_key, inputs),
            "critics": critics,
            "log_temperature": jnp.log(jnp.float32(self.initial_temperature)),
        }
        optimizer_state = {name: adam_state(part) for name, part in params.items()}
        return OffPolicyState(
            key, params, critics, optimizer_state, buffer, normalizer, env_state, jnp.int32(0)
        )

    def policy(self, actor: optax.Params, inputs: Array) -> pj.TanhGaussian:
        """The distribution over actions in [-1, 1], at normalised observations."""
        outputs = apply_network(self.actor_network, actor, 2 * self.env.action_dim, inputs)
        mean, log_std = jnp.split(outputs, 2, -1)
        # Outside this range the log std grows only slowly. A clip would leave it no gradient.
        inside = log_std.clip(-10, 2)
        return pj.TanhGaussian(mean, inside + jnp.arcsinh(log_std - inside))

    def q_values(self, critics: optax.Params, inputs: Array, actions: Array) -> Array:
        """Both critics' values, as `[2, rows]`."""
        return jnp.stack(
            [apply_network(self.critic_network, c, 1, inputs, actions)[:, 0] for c in critics]
        )

    def act(
        self, key: Array, state: OffPolicyState, observations: Array, greedy: bool = True
    ) -> Array:
        observations = self.check_observations(observations)
        policy = self.policy(state.params["actor"], state.normalizer.observation(observations))
        return pj.RescaleAction(self.env).rescale(policy.mode() if greedy else policy.sample(key))

    def path_entropy(self, state: OffPolicyState, batch: pj.NStepBatch, key: Array) -> Any:
        """The discounted entropy of the policy at the steps that an n-step target passes over."""
        if not isinstance(batch, pj.NStepPathBatch):
            return 0.0
        rows = batch.path_observations.reshape(-1, *self.env.observation_space.shape)
        policy = self.policy(state.params["actor"], state.normalizer.observation(rows))
        log_probs = policy.sample_with_log_prob(key)[1].reshape(batch.path_discounts.shape)
        return -(batch.path_discounts.astype(jnp.float32) * log_probs).sum(1)

    def loss(
        self, params: optax.Params, state: OffPolicyState, batch: pj.NStepBatch, key: Array
    ) -> tuple[Array, Metrics]:
        """All three losses. Each reads the others' parameters from `state`, with no gradient."""
        key, next_key, path_key = pj.fast_split(key, 3)
        inputs, next_inputs = map(
            state.normalizer.observation, (batch.observation, batch.next_observation)
        )
        temperature = jnp.exp(state.params["log_temperature"])

        next_policy = self.policy(state.params["actor"], next_inputs)
        next_actions, next_log_probs = next_policy.sample_with_log_prob(next_key)
        bonus = temperature * self.path_entropy(state, batch, path_key)
        q_loss = pj.soft_q_loss(
            q_values=self.q_values(params["critics"], inputs, batch.action),
            rewards=state.normalizer.reward(batch.reward) + bonus,
            discounts=batch.discount,
            next_q_values=self.q_values(state.target_params, next_inputs, next_actions),
            next_log_probs=next_log_probs,
            temperature=temperature,
        ).mean()

        actions, log_probs = self.policy(params["actor"], inputs).sample_with_log_prob(key)
        policy_loss = pj.soft_policy_loss(
            q_values=self.q_values(state.params["critics"], inputs, actions),
            log_probs=log_probs,
            temperature=temperature,
        ).mean()
        temperature_loss = pj.temperature_loss(
            log_temperature=params["log_temperature"],
            log_probs=log_probs,
            target_entropy=self.target_entropy * self.env.action_dim,
        ).mean()
        metrics = {"q_loss": q_loss, "policy_loss": policy_loss, "entropy": -log_probs.mean()}
        return q_loss + policy_loss + temperature_loss, {**metrics, "temperature": temperature}

    def update(self, state: OffPolicyState, progress: Array) -> tuple[OffPolicyState, Metrics]:
        actor, normalizer = state.params["actor"], state.normalizer
        state = self.collect(state, lambda x: self.policy(actor, normalizer.observation(x)))
        rate = self.current_rate(state, progress)

        def learn(state: OffPolicyState, key: Array) -> tuple[OffPolicyState, Metrics]:
            buffer, batch = state.buffer.sample(self.batch_size)
            grads, metrics = jax.grad(self.loss, has_aux=True)(state.params, state, batch, key)
            # Each part is clipped alone, so that the critics' large gradients do not slow the rest.
            params, optimizer_state = {}, {}
            for name, part in state.params.items():
                params[name], optimizer_state[name] = adam_step(
                    part, state.optimizer_state[name], grads[name], rate, self.max_grad_norm
                )
            target = optax.incremental_update(
                params["critics"], state.target_params, self.target_rate
            )
            return state.replace(
                params=params, target_params=target, optimizer_state=optimizer_state, buffer=buffer
            ), metrics

        keys = pj.fast_split(state.key, self.num_gradient_steps + 1)
        state, metrics = pj.scan(learn, state.replace(key=keys[0]), keys[1:])
        return state, {
            "episode_return": state.env_state.mean_return,
            **jax.tree.map(jnp.mean, metrics),
        }
