"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018)."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.typing import ArrayLike

import pulsatrix_jax as pj
from pulsatrix_jax import checks
from pulsatrix_jax.agents.kit import (
    MLP,
    Behavior,
    Metrics,
    OffPolicyAgent,
    OffPolicyState,
    apply_network,
    compiled_learn,
    computing_in,
    default_network,
    flatten_actions,
    init_network,
    init_optimizer,
    optimizer_step,
    sampling,
    unflatten_actions,
)


class SAC(OffPolicyAgent):
    """SAC with two critics, for bounded continuous actions. Its networks see them in [-1, 1]."""

    target_rate: float = 0.005
    """Tau of the target critics' Polyak average, after each gradient step."""
    initial_temperature: float = 1.0
    """Alpha, the coefficient of the entropy, at first."""
    target_entropy: float = -1.0
    """The entropy, per number in an action, that the temperature steers towards."""
    compute_dtype: str = struct.field(pytree_node=False, default="float32", kw_only=True)
    """What the networks compute in: float32 or bfloat16. Parameters are always float32."""
    actor: nn.Module | None = struct.field(pytree_node=False, default=None)
    """Maps `[n, ...]` observations to `[n, 2 * action_dim]`: the means, then the log stds."""
    critic: nn.Module | None = struct.field(pytree_node=False, default=None)
    """Maps `[n, ...]` observations and `[n, action_dim]` actions in [-1, 1] to `[n]` values."""

    @property
    def actor_network(self) -> nn.Module:
        """The given `actor`, or the default."""
        mlp = MLP(2 * self.env.action_dim, self.hidden_sizes, nn.relu, 0.01)
        default = default_network(self.env.observation_space, mlp, self.encode_observations)
        return computing_in(self.compute_dtype, self.actor or default)

    @property
    def critic_network(self) -> nn.Module:
        """The given `critic`, or the default."""
        mlp = MLP(1, self.hidden_sizes, nn.relu, layer_norm=self.layer_norm)
        default = default_network(self.env.observation_space, mlp, self.encode_observations)
        return computing_in(self.compute_dtype, self.critic or default)

    def check(self) -> None:
        super().check()
        for part in self.env.action_space.parts:
            if part.choices or (checks.is_concrete(part) and not part.is_bounded):
                raise ValueError("env: SAC needs bounded continuous actions; use PPO or IMPALA")
        checks.check_fraction(target_rate=self.target_rate)
        checks.check_positive(initial_temperature=self.initial_temperature)
        checks.check_finite(target_entropy=self.target_entropy)

    def check_run(self, total_steps: int) -> None:
        super().check_run(total_steps)
        checks.check_positive(target_rate=self.target_rate)

    def make_buffer(self, seed: ArrayLike) -> pj.Buffer:
        view = pj.NStepPath if self.n_step > 1 else pj.NStep
        return self.trajectories(view(self.n_step, self.gamma), seed)

    def initial_state(self, key: Array) -> OffPolicyState:
        key, actor_key, start_key, *critic_keys = pj.fast_split(key, 5)
        env_state, buffer, normalizer = self.start(start_key)
        inputs = normalizer.observation(self.env.observation_space.zeros((1,)))
        actions = jnp.zeros((1, self.env.action_dim), jnp.float32)
        critics = [init_network(self.critic_network, k, inputs, actions) for k in critic_keys]
        params = {
            "actor": init_network(self.actor_network, actor_key, inputs),
            "critics": critics,
            "log_temperature": jnp.log(jnp.float32(self.initial_temperature)),
        }
        optimizer_state = {
            name: init_optimizer(self.optimizer, part, self.learning_rate)
            for name, part in params.items()
        }
        return OffPolicyState(
            key, params, critics, optimizer_state, buffer, normalizer, env_state, jnp.int32(0)
        )

    def policy(self, actor: optax.Params, inputs: pj.PyTree, **mode: Any) -> pj.TanhGaussian:
        """Give the distribution over flat actions in [-1, 1].

        Args:
            actor: The actor's parameters.
            inputs: Normalised observations, with leaves `[n, ...]`.
            **mode: The `key` and `train` of `apply_network`.

        Returns:
            A distribution over `[n, action_dim]`.
        """
        outputs = apply_network(self.actor_network, actor, 2 * self.env.action_dim, inputs, **mode)
        mean, log_std = jnp.split(outputs, 2, -1)
        # The log std can pass this range by less than 1. A hard clip would leave it no gradient.
        inside = log_std.clip(-10, 2)
        return pj.TanhGaussian(mean, inside + jax.nn.soft_sign(log_std - inside))

    def q_values(
        self,
        critics: optax.Params,
        inputs: pj.PyTree,
        actions: Array,
        key: Array | None = None,
        train: bool = False,
    ) -> Array:
        """Give both critics' values.

        Args:
            critics: The online or the target critics' parameters.
            inputs: Normalised observations, with leaves `[n, ...]`.
            actions: In [-1, 1], `[n, action_dim]`.
            key: As for `apply_network`.
            train: As for `apply_network`.

        Returns:
            `[2, n]`.
        """
        keys = [None] * len(critics) if key is None else pj.fast_split(key, len(critics))
        apply = functools.partial(apply_network, self.critic_network, train=train)
        return jnp.stack(
            [apply(c, 1, inputs, actions, key=k)[:, 0] for c, k in zip(critics, keys, strict=True)]
        )

    def act(
        self, key: Array, state: OffPolicyState, observations: pj.PyTree, greedy: bool = True
    ) -> pj.PyTree:
        inputs = state.normalizer.observation(self.check_observations(observations))
        policy = self.policy(state.params["actor"], inputs, key=None if greedy else key)
        return self._to_env(policy.mode() if greedy else policy.sample(key))

    def explore(self, key: Array, state: OffPolicyState) -> Behavior:
        def policy(observations: pj.PyTree) -> pj.TanhGaussian:
            return self.policy(
                state.params["actor"], state.normalizer.observation(observations), key=key
            )

        held_key = key if self.hold_noise else None
        return sampling(self.envs, policy, held_key=held_key, convert=self._to_env)

    def loss(
        self, params: optax.Params, state: OffPolicyState, batch: pj.NStepBatch, key: Array
    ) -> tuple[Array, Metrics]:
        """Compute the sum of the critics', the actor's and the temperature's losses.

        Args:
            params: What is differentiated.
            state: Each loss reads the others' parameters from it, with no gradient.
            batch: With leaves `[n, ...]`.
            key: A random key.

        Returns:
            `(loss, metrics)`, all scalars.
        """
        keys, normalizer, now = iter(pj.fast_split(key, 8)), state.normalizer, state.params
        inputs, next_inputs = map(
            normalizer.observation, (batch.observation, batch.next_observation)
        )
        taken = flatten_actions(self.env.action_space, normalizer.unit_actions(batch.action))
        temperature = jnp.exp(now["log_temperature"])

        next_policy = self.policy(now["actor"], next_inputs, key=next(keys))
        next_actions, next_log_probs = next_policy.sample_with_log_prob(next(keys))
        bonus = temperature * self._path_entropy(state, batch, next(keys))
        q_loss = pj.soft_q_loss(
            q_values=self.q_values(params["critics"], inputs, taken, next(keys), train=True),
            rewards=normalizer.reward(batch.reward) + bonus,
            discounts=batch.discount,
            next_q_values=self.q_values(state.target_params, next_inputs, next_actions, next(keys)),
            next_log_probs=next_log_probs,
            temperature=temperature,
        ).mean()

        policy = self.policy(params["actor"], inputs, key=next(keys), train=True)
        actions, log_probs = policy.sample_with_log_prob(next(keys))
        policy_loss = pj.soft_policy_loss(
            q_values=self.q_values(now["critics"], inputs, actions, next(keys)),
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

    @compiled_learn
    def learn(
        self, state: OffPolicyState, steps: pj.Transition, progress: pj.Scalar = 0.0
    ) -> tuple[OffPolicyState, Metrics]:
        state = self.store(state, steps, state.normalizer.actions)
        rate = self.current_rate(state, progress)

        def descend(state: OffPolicyState, key: Array) -> tuple[OffPolicyState, Metrics]:
            buffer, batch = state.buffer.sample(self.batch_size)
            grads, metrics = jax.grad(self.loss, has_aux=True)(state.params, state, batch, key)
            # Each part is clipped alone, so that the critics' large gradients do not slow the rest.
            params, optimizer_state = {}, {}
            for name, part in state.params.items():
                params[name], optimizer_state[name] = optimizer_step(
                    self.optimizer,
                    part,
                    state.optimizer_state[name],
                    grads[name],
                    rate,
                    self.max_grad_norm,
                )
            target = optax.incremental_update(
                params["critics"], state.target_params, self.target_rate
            )
            return state.replace(
                params=params, target_params=target, optimizer_state=optimizer_state, buffer=buffer
            ), metrics

        keys = pj.fast_split(state.key, self.num_gradient_steps + 1)
        state, metrics = pj.scan(descend, state.replace(key=keys[0]), keys[1:])
        return state, jax.tree.map(jnp.mean, metrics)

    def _to_env(self, unit_actions: Array) -> pj.PyTree:
        space = self.env.action_space
        return space.project(
            pj.ActionScale.of(space).from_unit(unflatten_actions(space, unit_actions))
        )

    def _path_entropy(self, state: OffPolicyState, batch: pj.NStepBatch, key: Array) -> pj.Scalar:
        """The discounted entropy of the policy at the steps that an n-step target passes over."""
        if not isinstance(batch, pj.NStepPathBatch):
            return 0.0
        rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch.path_observations)
        policy = self.policy(state.params["actor"], state.normalizer.observation(rows), key=key)
        log_probs = policy.sample_with_log_prob(key)[1].reshape(batch.path_discounts.shape)
        return -(batch.path_discounts.astype(jnp.float32) * log_probs).sum(1)
