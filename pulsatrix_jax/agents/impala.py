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
from pulsatrix_jax.agents.kit import (
    ActorCritic,
    Agent,
    Behavior,
    Metrics,
    Optimizer,
    compiled_learn,
    flat_adam,
    init_optimizer,
    optimizer_step,
    sampling,
)


class IMPALAState(struct.PyTreeNode):
    key: Array
    params: optax.Params
    earlier_params: optax.Params
    """Those of the last `lag` updates, oldest first, on a leading axis."""
    optimizer_state: optax.OptState
    normalizer: pj.Normalizer
    env_state: pj.VectorState | None


class IMPALA(Agent):
    """IMPALA for any spaces, and masked actions."""

    learning_rate: float = 1e-3
    """The optimizer's step size."""
    gamma: float = 0.99
    """The discount factor."""
    rho_bar: float = 1.0
    """V-trace's clip on the importance ratio of each TD error."""
    c_bar: float = 1.0
    """V-trace's clip on the importance ratios of the trace."""
    lambda_: float = 1.0
    """The trace's decay."""
    value_weight: float = 0.5
    """The coefficient of the value loss, which is half the squared error."""
    entropy_weight: float = 0.01
    """The coefficient of the entropy bonus."""
    max_grad_norm: float = 1.0
    """Gradients are clipped to this global norm."""
    anneal: float = 0.0
    """A linear schedule: the learning rate ends at `1 - anneal` times its start."""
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
    optimizer: Optimizer = struct.field(pytree_node=False, default=flat_adam, kw_only=True)
    """A function from the learning rate to an optax transformation, such as `optax.adamw`."""
    encode_observations: bool = struct.field(pytree_node=False, default=True, kw_only=True)
    """Read categories one-hot and images by a ConvNet. If false, all are plain numbers."""
    compute_dtype: str = struct.field(pytree_node=False, default="float32", kw_only=True)
    """What the networks compute in: float32 or bfloat16. Parameters are always float32."""
    actor: nn.Module | None = struct.field(pytree_node=False, default=None)
    """Maps `[n, ...]` observations to `[n, action_dim]`: logits, or Gaussian means."""
    critic: nn.Module | None = struct.field(pytree_node=False, default=None)
    """Maps `[n, ...]` observations to `[n]` or `[n, 1]` values."""

    @property
    def steps_per_update(self) -> int:
        return self.num_envs * self.num_steps

    def network(self, normalizer: pj.Normalizer) -> ActorCritic:
        """Make the actor and critic.

        Args:
            normalizer: What they see observations through.

        Returns:
            The pair.
        """
        return ActorCritic.build(
            self.env,
            self.hidden_sizes,
            self.actor,
            self.critic,
            normalizer,
            self.compute_dtype,
            self.encode_observations,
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
        normalizer = pj.Normalizer.create(
            self.envs,
            self.normalize_observations,
            self.normalize_rewards,
            actions=True,
            categories=not self.encode_observations,
        )
        params = self.network(normalizer).init(params_key)
        optimizer_state = init_optimizer(self.optimizer, params, self.learning_rate)
        env_state = self.initial_env_state(reset_key)
        earlier = jax.tree.map(lambda x: jnp.repeat(x[None], self.lag, 0), params)
        return IMPALAState(key, params, earlier, optimizer_state, normalizer, env_state)

    def act(
        self, key: Array, state: IMPALAState, observations: pj.PyTree, greedy: bool = True
    ) -> pj.PyTree:
        return self.network(state.normalizer).act(key, state.params, observations, greedy)

    def loss(
        self, params: optax.Params, network: ActorCritic, steps: pj.Transition, behavior: Array
    ) -> tuple[Array, Metrics]:
        """Compute the V-trace losses.

        Args:
            params: What is differentiated.
            network: The actor and critic, in training mode.
            steps: A rollout, with leaves `[num_steps, num_envs, ...]`.
            behavior: The log-probabilities of its actions when taken, `[num_steps, num_envs]`.

        Returns:
            `(loss, metrics)`, all scalars.
        """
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

    def explore(self, key: Array, state: IMPALAState) -> Behavior:
        network = self.network(state.normalizer).using(key)
        stale = jax.tree.map(lambda x: x[0], state.earlier_params) if self.lag else state.params
        return sampling(self.envs, functools.partial(network.policy, stale), log_probs=True)

    @compiled_learn
    def learn(
        self, state: IMPALAState, steps: pj.Transition, progress: pj.Scalar = 0.0
    ) -> tuple[IMPALAState, Metrics]:
        key, steps_key, network_key = pj.fast_split(state.key, 3)
        normalizer = state.normalizer.update(steps, self.gamma)
        # The loss sees observations as the actor did, so that the ratio measures the lag alone.
        network = self.network(normalizer.replace(observations=state.normalizer.observations))
        steps = network.with_log_probs(steps_key, state.params, steps)
        grads, metrics = jax.grad(self.loss, has_aux=True)(
            state.params, network.using(network_key, train=True), steps, steps.extras
        )
        rate = (1 - self.anneal * progress) * self.learning_rate
        params, optimizer_state = optimizer_step(
            self.optimizer, state.params, state.optimizer_state, grads, rate, self.max_grad_norm
        )
        earlier = jax.tree.map(
            lambda earlier, now: jnp.concatenate([earlier, now[None]])[1:],
            state.earlier_params,
            state.params,
        )
        return IMPALAState(
            key, params, earlier, optimizer_state, normalizer, state.env_state
        ), metrics
