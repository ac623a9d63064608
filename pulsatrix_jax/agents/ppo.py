"""Proximal policy optimization (Schulman et al. 2017)."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

import pulsatrix_jax as pj
from pulsatrix_jax.agents.actor_critic import ActorCritic
from pulsatrix_jax.agents.base import Agent, Metrics
from pulsatrix_jax.core import checks
from pulsatrix_jax.core.types import PyTree


class Batch(NamedTuple):
    observations: Array
    actions: Array
    old_log_probs: Array
    advantages: Array
    returns: Array


class PPOState(struct.PyTreeNode):
    key: Array
    params: PyTree
    optimizer_state: optax.OptState
    env_state: pj.VectorState


class PPO(Agent):
    """PPO for discrete, masked and continuous actions."""

    learning_rate: float = 3e-4
    """Adam's step size."""
    gamma: float = 0.99
    """The discount."""
    gae_lambda: float = 0.95
    """GAE's trade of bias against variance."""
    clip: float = 0.2
    """How far the probability ratio may move from 1."""
    value_weight: float = 1.0
    """The weight of half the squared value error."""
    entropy_weight: float = 0.0
    """The weight of the entropy bonus."""
    max_grad_norm: float = 0.5
    """Gradients are scaled down to this global norm."""
    anneal: float = 0.0
    """The share of the learning rate and clip that is gone, linearly, by the end of the run."""
    num_envs: int = struct.field(pytree_node=False, default=8)
    """Environments that are stepped together."""
    num_steps: int = struct.field(pytree_node=False, default=128)
    """Steps of each environment per update."""
    num_epochs: int = struct.field(pytree_node=False, default=4)
    """Passes over each rollout."""
    num_minibatches: int = struct.field(pytree_node=False, default=4)
    """Gradient steps per pass."""
    hidden_sizes: tuple[int, ...] = struct.field(pytree_node=False, default=(64, 64))
    """The layers of the default actor and critic."""
    actor: nn.Module | None = struct.field(pytree_node=False, default=None)
    """Maps `[n, ...]` observations to `[n, action_dim]` logits, or Gaussian means."""
    critic: nn.Module | None = struct.field(pytree_node=False, default=None)
    """Maps `[n, ...]` observations to `[n]` or `[n, 1]` values."""

    @property
    def steps_per_update(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def envs(self) -> pj.VectorEnv:
        return pj.VectorEnv(self.env, self.num_envs)

    @property
    def network(self) -> ActorCritic:
        return ActorCritic.build(self.env, self.hidden_sizes, self.actor, self.critic)

    def optimizer(self, scale: Any = 1.0) -> optax.GradientTransformation:
        adam = optax.adam(scale * self.learning_rate, eps=1e-5)
        return optax.flatten(optax.chain(optax.clip_by_global_norm(self.max_grad_norm), adam))

    def check(self) -> None:
        super().check()
        checks.check_fraction(gamma=self.gamma, gae_lambda=self.gae_lambda, anneal=self.anneal)
        checks.check_limit(clip=self.clip, max_grad_norm=self.max_grad_norm)
        checks.check_non_negative(
            learning_rate=self.learning_rate,
            value_weight=self.value_weight,
            entropy_weight=self.entropy_weight,
        )
        checks.check_divides("num_minibatches", self.num_minibatches, self.steps_per_update)

    def _init(self, key: Array) -> PPOState:
        key, params_key, reset_key = pj.fast_split(key, 3)
        env_state, observations = self.envs.reset(reset_key)
        params = self.network.init(params_key, observations)
        return PPOState(key, params, self.optimizer().init(params), env_state)

    def act(self, key: Array, state: PPOState, observations: Array, greedy: bool = True) -> Array:
        policy = self.network.policy(state.params, observations)
        return policy.mode() if greedy else policy.sample(key)

    def loss(self, params: PyTree, batch: Batch, clip: Any) -> tuple[Array, Metrics]:
        policy = self.network.policy(params, batch.observations)
        policy_loss = pj.clipped_surrogate_loss(
            log_probs=policy.log_prob(batch.actions),
            old_log_probs=batch.old_log_probs,
            advantages=pj.standardize(batch.advantages),
            clip=clip,
        ).mean()
        values = self.network.value(params, batch.observations)
        value_loss = pj.value_loss(values=values, targets=batch.returns).mean()
        entropy = policy.entropy().mean()
        loss = policy_loss + self.value_weight * value_loss - self.entropy_weight * entropy
        return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}

    def _step(self, state: PPOState, progress: Array) -> tuple[PPOState, Metrics]:
        key, rollout_key, shuffle_key = pj.fast_split(state.key, 3)
        network, params = self.network, state.params
        env_state, steps = network.rollout(
            rollout_key, params, self.envs, state.env_state, self.num_steps
        )

        # Values and log-probabilities need no sequential loop: one wide call gives them all.
        values = network.value(params, steps.observation)
        advantages, returns = pj.gae(
            rewards=steps.reward,
            values=values,
            next_values=network.value(params, steps.next_observation),
            terminated=steps.terminated,
            truncated=steps.truncated,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
        )
        log_probs = network.policy(params, steps.observation).log_prob(steps.action)
        batch = Batch(steps.observation, steps.action, log_probs, advantages, returns)
        batch = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)

        scale = 1 - self.anneal * progress

        def learn(carry: Any, minibatch: Batch) -> tuple[Any, Metrics]:
            params, optimizer_state = carry
            grads, metrics = jax.grad(self.loss, has_aux=True)(params, minibatch, scale * self.clip)
            updates, optimizer_state = self.optimizer(scale).update(grads, optimizer_state)
            return (optax.apply_updates(params, updates), optimizer_state), metrics

        (params, optimizer_state), metrics = pj.scan(
            learn,
            (params, state.optimizer_state),
            pj.minibatches(shuffle_key, batch, self.num_minibatches, self.num_epochs),
        )
        metrics = {"episode_return": env_state.mean_return, **jax.tree.map(jnp.mean, metrics)}
        return PPOState(key, params, optimizer_state, env_state), metrics
