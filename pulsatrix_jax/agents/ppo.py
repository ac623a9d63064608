"""Proximal policy optimization (Schulman et al. 2017)."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

import pulsatrix_jax as pj
from pulsatrix_jax import checks
from pulsatrix_jax.agents.acting import sample_rollout
from pulsatrix_jax.agents.actor_critic import ActorCritic
from pulsatrix_jax.agents.base import Agent, Metrics
from pulsatrix_jax.agents.optimizer import adam_state, adam_step


class Batch(NamedTuple):
    observations: Array
    actions: Array
    old_log_probs: Array
    advantages: Array
    returns: Array


class PPOState(struct.PyTreeNode):
    key: Array
    params: optax.Params
    optimizer_state: optax.OptState
    normalizer: pj.Normalizer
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
    num_envs: int = struct.field(pytree_node=False, default=8, kw_only=True)
    """Environments that are stepped together."""
    num_steps: int = struct.field(pytree_node=False, default=128)
    """Steps of each environment per update."""
    num_epochs: int = struct.field(pytree_node=False, default=4)
    """Passes over each rollout."""
    num_minibatches: int = struct.field(pytree_node=False, default=4)
    """Gradient steps per pass."""
    hidden_sizes: tuple[int, ...] = struct.field(pytree_node=False, default=(64, 64))
    """The layers of the default actor and critic."""
    normalize_observations: bool = struct.field(pytree_node=False, default=False)
    """Feed the networks observations of running mean 0 and variance 1."""
    normalize_rewards: bool = struct.field(pytree_node=False, default=False)
    """Divide rewards by the running spread of the return."""
    compute_dtype: str = struct.field(pytree_node=False, default="float32", kw_only=True)
    """What the networks compute in: float32 or bfloat16. Parameters are always float32."""
    actor: nn.Module | None = struct.field(pytree_node=False, default=None)
    """Maps `[n, ...]` observations to `[n, action_dim]` logits, or Gaussian means."""
    critic: nn.Module | None = struct.field(pytree_node=False, default=None)
    """Maps `[n, ...]` observations to `[n]` or `[n, 1]` values."""

    @property
    def steps_per_update(self) -> int:
        return self.num_envs * self.num_steps

    def network(self, normalizer: pj.Normalizer) -> ActorCritic:
        """The actor and critic, which see observations through `normalizer`."""
        return ActorCritic.build(
            self.env, self.hidden_sizes, self.actor, self.critic, normalizer, self.compute_dtype
        )

    def check(self) -> None:
        super().check()
        checks.check_fraction(gamma=self.gamma, gae_lambda=self.gae_lambda, anneal=self.anneal)
        checks.check_limit(clip=self.clip)
        checks.check_threshold(max_grad_norm=self.max_grad_norm)
        checks.check_non_negative(
            learning_rate=self.learning_rate,
            value_weight=self.value_weight,
            entropy_weight=self.entropy_weight,
        )
        checks.check_divides("num_minibatches", self.num_minibatches, self.steps_per_update)
        # One advantage alone standardises to 0, and nothing would be learned.
        checks.check_size("the minibatch size", self.steps_per_update // self.num_minibatches, 2)

    def check_run(self, total_steps: int) -> None:
        checks.check_positive(learning_rate=self.learning_rate)
        checks.check_threshold(clip=self.clip)

    def initial_state(self, key: Array) -> PPOState:
        key, params_key, reset_key = pj.fast_split(key, 3)
        env_state, observations = self.envs.reset(reset_key)
        normalizer = pj.Normalizer.create(
            self.envs, self.normalize_observations, self.normalize_rewards
        )
        params = self.network(normalizer).init(params_key, observations)
        return PPOState(key, params, adam_state(params), normalizer, env_state)

    def act(self, key: Array, state: PPOState, observations: Array, greedy: bool = True) -> Array:
        policy = self.network(state.normalizer).policy(state.params, observations)
        return policy.mode() if greedy else policy.sample(key)

    def loss(
        self, params: optax.Params, network: ActorCritic, batch: Batch, clip: Any
    ) -> tuple[Array, Metrics]:
        """The clipped surrogate, value and entropy terms on one minibatch, and their metrics."""
        policy = network.policy(params, batch.observations)
        policy_loss = pj.clipped_surrogate_loss(
            log_probs=policy.log_prob(batch.actions),
            old_log_probs=batch.old_log_probs,
            advantages=pj.standardize(batch.advantages),
            clip=clip,
        ).mean()
        values = network.value(params, batch.observations)
        value_loss = pj.value_loss(values=values, targets=batch.returns).mean()
        entropy = policy.entropy().mean()
        loss = policy_loss + self.value_weight * value_loss - self.entropy_weight * entropy
        return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}

    def update(self, state: PPOState, progress: Array) -> tuple[PPOState, Metrics]:
        key, rollout_key, shuffle_key = pj.fast_split(state.key, 3)
        # The loss sees observations as the actor did, or the ratio would not start at 1.
        params, network = state.params, self.network(state.normalizer)
        policy = functools.partial(network.policy, params)
        env_state, steps = sample_rollout(
            rollout_key, self.envs, state.env_state, policy, self.num_steps, log_probs=True
        )

        normalizer = state.normalizer.update(steps, self.gamma)
        # Values need no sequential loop: one wide call gives them all.
        values = network.value(params, steps.observation)
        advantages, returns = pj.gae(
            rewards=normalizer.reward(steps.reward),
            values=values,
            next_values=network.next_values(params, steps, values),
            terminated=steps.terminated,
            truncated=steps.truncated,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
        )
        batch = Batch(steps.observation, steps.action, steps.extras, advantages, returns)
        batch = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)
        scale = 1 - self.anneal * progress
        clip, rate = scale * self.clip, scale * self.learning_rate

        def learn(carry: Any, batch: Batch) -> tuple[Any, Metrics]:
            params, optimizer_state = carry
            grads, metrics = jax.grad(self.loss, has_aux=True)(params, network, batch, clip)
            return adam_step(params, optimizer_state, grads, rate, self.max_grad_norm), metrics

        minibatches = pj.minibatches(shuffle_key, batch, self.num_minibatches, self.num_epochs)
        (params, optimizer_state), metrics = pj.scan(
            learn, (params, state.optimizer_state), minibatches
        )
        metrics = {"episode_return": env_state.mean_return, **jax.tree.map(jnp.mean, metrics)}
        return PPOState(key, params, optimizer_state, normalizer, env_state), metrics
