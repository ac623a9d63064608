"""IMPALA (Espeholt et al. 2018): an actor-critic that learns, by V-trace, from stale actors."""

import functools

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


class IMPALAState(struct.PyTreeNode):
    key: Array
    params: optax.Params
    earlier_params: optax.Params
    """Those of the last `lag` updates, oldest first, on a leading axis."""
    optimizer_state: optax.OptState
    normalizer: pj.Normalizer
    env_state: pj.VectorState


class IMPALA(Agent):
    """IMPALA for discrete, masked and continuous actions."""

    learning_rate: float = 1e-3
    """Adam's step size."""
    gamma: float = 0.99
    """The discount."""
    rho_bar: float = 1.0
    """The cap on the probability ratio in each error."""
    c_bar: float = 1.0
    """The cap on the probability ratio in the trace."""
    lambda_: float = 1.0
    """The trace's decay."""
    value_weight: float = 0.5
    """The weight of half the squared value error."""
    entropy_weight: float = 0.01
    """The weight of the entropy bonus."""
    max_grad_norm: float = 1.0
    """Gradients are scaled down to this global norm."""
    anneal: float = 0.0
    """The share of the learning rate that is gone, linearly, by the end of the run."""
    lag: int = struct.field(pytree_node=False, default=2, metadata={"minimum": 0})
    """How many updates old the acting parameters are. At 0 they are current, and this is A2C."""
    num_envs: int = struct.field(pytree_node=False, default=16, kw_only=True)
    """Environments that are stepped together."""
    num_steps: int = struct.field(pytree_node=False, default=16)
    """Steps of each environment per update."""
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
        checks.check_fraction(gamma=self.gamma, lambda_=self.lambda_, anneal=self.anneal)
        checks.check_limit(rho_bar=self.rho_bar, c_bar=self.c_bar)
        checks.check_threshold(max_grad_norm=self.max_grad_norm)
        checks.check_non_negative(
            learning_rate=self.learning_rate,
            value_weight=self.value_weight,
            entropy_weight=self.entropy_weight,
        )

    def check_run(self, total_steps: int) -> None:
        checks.check_positive(learning_rate=self.learning_rate)
        checks.check_threshold(rho_bar=self.rho_bar)

    def initial_state(self, key: Array) -> IMPALAState:
        key, params_key, reset_key = pj.fast_split(key, 3)
        env_state, observations = self.envs.reset(reset_key)
        normalizer = pj.Normalizer.create(
            self.envs, self.normalize_observations, self.normalize_rewards
        )
        params = self.network(normalizer).init(params_key, observations)
        earlier = jax.tree.map(lambda x: jnp.repeat(x[None], self.lag, 0), params)
        return IMPALAState(key, params, earlier, adam_state(params), normalizer, env_state)

    def act(
        self, key: Array, state: IMPALAState, observations: Array, greedy: bool = True
    ) -> Array:
        policy = self.network(state.normalizer).policy(state.params, observations)
        return policy.mode() if greedy else policy.sample(key)

    def loss(
        self, params: optax.Params, network: ActorCritic, steps: pj.Transition, behavior: Array
    ) -> tuple[Array, Metrics]:
        """The V-trace losses on a rollout whose log-probabilities were `behavior`."""
        policy = network.policy(params, steps.observation)
        log_probs, values = policy.log_prob(steps.action), network.value(params, steps.observation)
        advantages, returns = pj.vtrace(
            rewards=network.normalizer.reward(steps.reward),
            values=values,
            next_values=network.next_values(params, steps, values),
            terminated=steps.terminated,
            truncated=steps.truncated,
            behavior_log_probs=behavior,
            target_log_probs=log_probs,
            gamma=self.gamma,
            rho_bar=self.rho_bar,
            c_bar=self.c_bar,
            lambda_=self.lambda_,
        )
        metrics = {
            "policy_loss": pj.policy_gradient_loss(
                log_probs=log_probs, advantages=advantages
            ).mean(),
            "value_loss": pj.value_loss(values=values, targets=returns).mean(),
            "entropy": policy.entropy().mean(),
            "log_ratio": abs(log_probs - behavior).mean(),
        }
        loss = metrics["policy_loss"] + self.value_weight * metrics["value_loss"]
        return loss - self.entropy_weight * metrics["entropy"], metrics

    def update(self, state: IMPALAState, progress: Array) -> tuple[IMPALAState, Metrics]:
        key, rollout_key = pj.fast_split(state.key)
        history = jax.tree.map(
            lambda earlier, now: jnp.concatenate([earlier, now[None]]),
            state.earlier_params,
            state.params,
        )
        stale = jax.tree.map(lambda x: x[0], history)
        policy = functools.partial(self.network(state.normalizer).policy, stale)
        env_state, steps = sample_rollout(
            rollout_key, self.envs, state.env_state, policy, self.num_steps, log_probs=True
        )

        normalizer = state.normalizer.update(steps, self.gamma)
        # The loss sees observations as the actor did, so that the ratio measures the lag alone.
        network = self.network(normalizer.replace(observations=state.normalizer.observations))
        grads, metrics = jax.grad(self.loss, has_aux=True)(
            state.params, network, steps, steps.extras
        )
        rate = (1 - self.anneal * progress) * self.learning_rate
        params, optimizer_state = adam_step(
            state.params, state.optimizer_state, grads, rate, self.max_grad_norm
        )
        earlier = jax.tree.map(lambda x: x[1:], history)
        state = IMPALAState(key, params, earlier, optimizer_state, normalizer, env_state)
        return state, {"episode_return": env_state.mean_return, **metrics}
