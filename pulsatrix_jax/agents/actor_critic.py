"""An actor and a critic fitted to an environment's action space."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from pulsatrix_jax.agents.networks import MLP
from pulsatrix_jax.core import checks
from pulsatrix_jax.core.keys import fast_split
from pulsatrix_jax.core.transition import Transition
from pulsatrix_jax.core.types import PyTree
from pulsatrix_jax.envs.base import Environment
from pulsatrix_jax.envs.rollout import rollout
from pulsatrix_jax.envs.vector import VectorEnv, VectorState
from pulsatrix_jax.losses.distributions import Categorical, Gaussian


@dataclasses.dataclass(frozen=True)
class ActorCritic:
    """Turns two networks into a policy and a value function, for any leading axes."""

    env: Environment
    actor: nn.Module
    critic: nn.Module

    @classmethod
    def build(
        cls,
        env: Environment,
        hidden_sizes: tuple[int, ...],
        actor: nn.Module | None,
        critic: nn.Module | None,
    ) -> "ActorCritic":
        """Use an MLP wherever no network is given. The default actor starts near uniform."""
        if len(env.action_space.shape) > 1:
            raise ValueError(f"env: expected flat actions, got shape {env.action_space.shape}")
        actor = actor or MLP(env.action_dim, hidden_sizes, output_gain=0.01)
        return cls(env, actor, critic or MLP(1, hidden_sizes))

    def init(self, key: Array, observations: Array) -> PyTree:
        """Return the parameters. A Gaussian's `log_std` is learned, and the same in every state."""
        actor_key, critic_key = fast_split(key)
        params: dict[str, Any] = {
            "actor": self.actor.init(actor_key, observations),
            "critic": self.critic.init(critic_key, observations),
        }
        if not self.env.is_discrete:
            params["log_std"] = jnp.zeros(self.env.action_dim, jnp.float32)
        return params

    def policy(self, params: PyTree, observations: Array) -> Categorical | Gaussian:
        """The distribution over actions at each observation."""

        def outputs(rows: Array) -> tuple[Array, Array | None]:
            shape = (len(rows), self.env.action_dim)
            scores = checks.check_shape(
                "actor's output", self.actor.apply(params["actor"], rows), shape
            )
            return scores, jax.vmap(self.env.valid_actions_mask)(rows)

        scores, mask = self._over_rows(outputs, observations)
        return (
            Categorical(scores, mask)
            if self.env.is_discrete
            else Gaussian(scores, params["log_std"])
        )

    def value(self, params: PyTree, observations: Array) -> Array:
        """The value of each observation."""

        def outputs(rows: Array) -> Array:
            values = self.critic.apply(params["critic"], rows)
            return checks.check_shape(
                "critic's output", values, (len(rows),), (len(rows), 1)
            ).ravel()

        return self._over_rows(outputs, observations)

    def rollout(
        self, key: Array, params: PyTree, envs: VectorEnv, state: VectorState, num_steps: int
    ) -> tuple[VectorState, Transition]:
        """Act on samples of the policy, with their noise drawn outside the loop."""

        def act(noise: Array, observations: Array) -> tuple[Array, None]:
            return self.policy(params, observations).sample_from(noise), None

        noise = self.policy(params, state.observation).noise
        return rollout(key, envs, state, act, num_steps, noise=noise)[:2]

    def _over_rows(self, function: Callable[[Array], PyTree], observations: Array) -> PyTree:
        shape = self.env.observation_space.shape
        observations = checks.as_array("observations", observations)
        leading = observations.shape[: max(observations.ndim - len(shape), 0)]
        checks.check_shape("observations", observations, (*leading, *shape))
        outputs = function(jnp.reshape(observations, (-1, *shape)))
        return jax.tree.map(lambda x: x.reshape((*leading, *x.shape[1:])), outputs)
