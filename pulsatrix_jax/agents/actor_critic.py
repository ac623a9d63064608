"""An actor and a critic fitted to an environment's spaces."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from pulsatrix_jax.agents.acting import action_masks
from pulsatrix_jax.core import checks, trees
from pulsatrix_jax.core.loops import match_carry, scan
from pulsatrix_jax.core.transition import Transition
from pulsatrix_jax.core.trees import following
from pulsatrix_jax.core.tuning.random import fast_split
from pulsatrix_jax.core.types import PyTree
from pulsatrix_jax.envs.base import Environment
from pulsatrix_jax.envs.normalization import Normalizer
from pulsatrix_jax.networks.calls import apply_network, computing_in, init_network
from pulsatrix_jax.networks.encoder import default_network
from pulsatrix_jax.networks.heads import action_distribution
from pulsatrix_jax.networks.mlp import MLP

TAIL_DRAWS = 32


@dataclasses.dataclass(frozen=True)
class ActorCritic:
    """Turns two networks into a policy and a value function, for any leading axes.

    Attributes:
        env: The environment, for its spaces and masks.
        actor: Gives the `outputs` of `action_distribution`.
        critic: Gives values.
        normalizer: What observations, and the actor's outputs, pass through.
        key: The networks' randomness, or None.
        train: Whether the networks are in training mode.
    """

    env: Environment
    actor: nn.Module
    critic: nn.Module
    normalizer: Normalizer
    key: Array | None = None
    train: bool = False

    @classmethod
    def build(
        cls,
        env: Environment,
        hidden_sizes: tuple[int, ...],
        actor: nn.Module | None,
        critic: nn.Module | None,
        normalizer: Normalizer,
        compute_dtype: str = "float32",
        encode_observations: bool = True,
    ) -> Self:
        """Use an MLP wherever no network is given. The default actor starts near uniform.

        Args:
            env: The environment.
            hidden_sizes: The layers of the default networks.
            actor: Maps observations with leaves `[n, ...]` to `[n, action_dim]`, or None.
            critic: Maps them to `[n]` or `[n, 1]`, or None.
            normalizer: What observations, and the actor's outputs, pass through.
            compute_dtype: "float32" or "bfloat16".
            encode_observations: Whether the default networks read categories and images as such.

        Returns:
            The pair, without randomness and not in training mode.
        """

        def choose(given: nn.Module | None, default: MLP) -> nn.Module:
            space = env.observation_space
            return computing_in(
                compute_dtype, given or default_network(space, default, encode_observations)
            )

        actor = choose(actor, MLP(env.action_dim, hidden_sizes, output_gain=0.01))
        return cls(env, actor, choose(critic, MLP(1, hidden_sizes)), normalizer)

    def using(self, key: Array | None, train: bool = False) -> Self:
        """Set how the networks are called, as in `apply_network`.

        Args:
            key: Their randomness.
            train: Whether they are in training mode, as in a loss.

        Returns:
            A changed copy.
        """
        return dataclasses.replace(self, key=key, train=train)

    def init(self, key: Array, observations: PyTree | None = None) -> PyTree:
        """Initialise both networks.

        Args:
            key: A random key.
            observations: Examples, with leaves `[n, ...]`. By default, one of zeros.

        Returns:
            The "actor", the "critic", and for continuous actions a "log_std" that all states share.
        """
        actor_key, critic_key = fast_split(key)
        if observations is None:
            observations = self.env.observation_space.zeros((1,))
        inputs = self.normalizer.observation(observations)
        params = {
            "actor": init_network(self.actor, actor_key, inputs),
            "critic": init_network(self.critic, critic_key, inputs),
        }
        if count := sum(part.size for part in self.env.action_space.parts if not part.choices):
            params["log_std"] = jnp.zeros(count, jnp.float32)
        return params

    def policy(self, params: PyTree, observations: PyTree) -> Any:
        """Give the distribution over actions.

        Args:
            params: From `init`.
            observations: With leaves `[*batch, ...]`.

        Returns:
            What `action_distribution` does, over `[*batch]`.
        """

        def outputs(rows: PyTree) -> tuple[Array, Array | None]:
            scores = self._apply(self.actor, params["actor"], self.env.action_dim, rows, 0)
            return scores, action_masks(self.env, rows)

        scores, mask = self._over_rows(outputs, observations)
        space, scale = self.env.action_space, self.normalizer.actions
        return action_distribution(space, scores, params.get("log_std"), scale, mask)

    def act(self, key: Array, params: PyTree, observations: PyTree, greedy: bool) -> PyTree:
        """Choose actions.

        Args:
            key: A random key.
            params: From `init`.
            observations: With leaves `[*batch, ...]`.
            greedy: Whether to take the mode, or a sample.

        Returns:
            Elements of the action space, with leaves `[*batch, ...]`.
        """
        policy = self.using(None if greedy else key).policy(params, observations)
        return self.env.action_space.project(policy.mode() if greedy else policy.sample(key))

    def with_log_probs(self, key: Array, params: PyTree, steps: Transition) -> Transition:
        """Make `steps.extras` the behaviour's log-probabilities, if it is None.

        The steps are then taken to be samples of this policy. Clipping has hidden the sample behind
        an action on a bound, so another is drawn from the same tail.

        Args:
            key: A random key.
            params: From `init`.
            steps: With leaves `[num_steps, num_envs, ...]`.

        Returns:
            Steps whose `extras` are `[num_steps, num_envs]`.
        """
        if steps.extras is not None:
            shape = steps.reward.shape
            name = "steps.extras, the log-probabilities of the actions"
            return steps.replace(extras=checks.check_shape(name, steps.extras, shape))
        policy, space = self.policy(params, steps.observation), self.env.action_space

        def redraw(actions: PyTree, key: Array) -> tuple[PyTree, None]:
            sample = policy.sample(key)
            clips_alike = jax.tree.map(
                jnp.equal, space.project(sample), space.project(steps.action)
            )
            return jax.tree.map(jnp.where, clips_alike, sample, actions), None

        actions = steps.action
        if "log_std" in params:
            actions = trees.cast_like(actions, policy.mode())
            actions, _ = scan(redraw, actions, fast_split(key, TAIL_DRAWS))
        return steps.replace(action=actions, extras=policy.log_prob(actions))

    def value(self, params: PyTree, observations: PyTree) -> Array:
        """Give the critic's values.

        Args:
            params: From `init`.
            observations: With leaves `[*batch, ...]`.

        Returns:
            `[*batch]`.
        """
        return self._over_rows(
            lambda rows: self._apply(self.critic, params["critic"], 1, rows, 1)[:, 0], observations
        )

    def next_values(self, params: PyTree, steps: Transition, values: Array) -> Array:
        """Give the value of each `next_observation` of a rollout, with no gradient.

        Within an episode that is the next row's, so the critic runs only on the last row and on
        truncations. After a termination it means nothing.

        Args:
            params: From `init`.
            steps: With leaves `[num_steps, num_envs, ...]`.
            values: Those of `steps.observation`, `[num_steps, num_envs]`.

        Returns:
            `[num_steps, num_envs]`.
        """
        params, successors, values = lax.stop_gradient((params, steps.next_observation, values))
        times, envs = jnp.arange(len(values))[:, None], jnp.arange(values.shape[1])

        def evaluate_next(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            next_values, unknown = carry
            first = unknown.argmax(0)
            now = unknown & (times == first[None])
            rows = jax.tree.map(lambda x: x[first, envs], successors)
            found = self.using(self.key).value(params, rows)
            return jnp.where(now, found[None], next_values), unknown & ~now

        carry = match_carry(evaluate_next, (following(values), steps.truncated.at[-1].set(True)))
        return lax.while_loop(lambda carry: carry[1].any(), evaluate_next, carry)[0]

    def _apply(
        self, network: nn.Module, params: PyTree, width: int, rows: PyTree, stream: int
    ) -> Array:
        key = None if self.key is None else fast_split(self.key, 4)[2 + stream]
        inputs = self.normalizer.observation(rows)
        return apply_network(network, params, width, inputs, key=key, train=self.train)

    def _over_rows(self, function: Callable[[PyTree], PyTree], observations: PyTree) -> PyTree:
        space = self.env.observation_space
        batch = space.batch_shape("observations", observations)
        rows = space.map(
            lambda _, part, x: jnp.reshape(x, (-1, *part.shape)),
            space.check_shape("observations", observations, batch),
        )
        return jax.tree.map(lambda x: x.reshape((*batch, *x.shape[1:])), function(rows))
