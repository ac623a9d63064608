"""An actor and a critic fitted to an environment's action space."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from pulsatrix_jax.agents.acting import action_masks
from pulsatrix_jax.agents.networks import MLP, apply_network, computing_in, init_network
from pulsatrix_jax.core import checks
from pulsatrix_jax.core.keys import fast_split
from pulsatrix_jax.core.loops import match_carry
from pulsatrix_jax.core.transition import Transition
from pulsatrix_jax.core.types import PyTree
from pulsatrix_jax.envs.base import Environment
from pulsatrix_jax.envs.normalization import Normalizer
from pulsatrix_jax.losses.distributions import Categorical, Gaussian
from pulsatrix_jax.returns.recurrence import following


@dataclasses.dataclass(frozen=True)
class ActorCritic:
    """Turns two networks into a policy and a value function, for any leading axes."""

    env: Environment
    actor: nn.Module
    critic: nn.Module
    normalizer: Normalizer

    @classmethod
    def build(
        cls,
        env: Environment,
        hidden_sizes: tuple[int, ...],
        actor: nn.Module | None,
        critic: nn.Module | None,
        normalizer: Normalizer,
        compute_dtype: str = "float32",
    ) -> "ActorCritic":
        """Use an MLP wherever no network is given. The default actor starts near uniform."""
        if len(env.action_space.shape) > 1:
            raise ValueError(f"env: expected flat actions, got shape {env.action_space.shape}")
        actor = actor or MLP(env.action_dim, hidden_sizes, output_gain=0.01)
        actor, critic = (
            computing_in(compute_dtype, network)
            for network in (actor, critic or MLP(1, hidden_sizes))
        )
        return cls(env, actor, critic, normalizer)

    def init(self, key: Array, observations: Array) -> PyTree:
        """Return the parameters. A Gaussian's `log_std` is learned, and the same in every state."""
        actor_key, critic_key = fast_split(key)
        observations = self.normalizer.observation(observations)
        params: dict[str, Any] = {
            "actor": init_network(self.actor, actor_key, observations),
            "critic": init_network(self.critic, critic_key, observations),
        }
        if not self.env.is_discrete:
            params["log_std"] = jnp.zeros(self.env.action_dim, jnp.float32)
        return params

    def policy(self, params: PyTree, observations: Array) -> Categorical | Gaussian:
        """The distribution over actions at each observation."""

        def outputs(rows: Array) -> tuple[Array, Array | None]:
            inputs = self.normalizer.observation(rows)
            scores = apply_network(self.actor, params["actor"], self.env.action_dim, inputs)
            return scores, action_masks(self.env, rows)

        scores, mask = self._over_rows(outputs, observations)
        return (
            Categorical(scores, mask)
            if self.env.is_discrete
            else Gaussian(scores, params["log_std"])
        )

    def value(self, params: PyTree, observations: Array) -> Array:
        """The value of each observation."""

        def outputs(rows: Array) -> Array:
            inputs = self.normalizer.observation(rows)
            return apply_network(self.critic, params["critic"], 1, inputs)[:, 0]

        return self._over_rows(outputs, observations)

    def next_values(self, params: PyTree, steps: Transition, values: Array) -> Array:
        """The value of each `next_observation` of a rollout, given those of its observations.

        Within an episode that is the next row's, so the critic runs only on the last row and on
        truncations. After a termination it means nothing. There is no gradient.
        """
        params, successors, values = lax.stop_gradient((params, steps.next_observation, values))
        times, envs = jnp.arange(len(values))[:, None], jnp.arange(values.shape[1])

        def evaluate_next(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            next_values, unknown = carry
            first = unknown.argmax(0)
            now = unknown & (times == first[None])
            found = self.value(params, successors[first, envs])
            return jnp.where(now, found[None], next_values), unknown & ~now

        carry = match_carry(evaluate_next, (following(values), steps.truncated.at[-1].set(True)))
        return lax.while_loop(lambda carry: carry[1].any(), evaluate_next, carry)[0]

    def _over_rows(self, function: Callable[[Array], PyTree], observations: Array) -> PyTree:
        shape = self.env.observation_space.shape
        leading = checks.leading_shape("observations", observations, shape)
        outputs = function(jnp.reshape(checks.as_array("observations", observations), (-1, *shape)))
        return jax.tree.map(lambda x: x.reshape((*leading, *x.shape[1:])), outputs)
