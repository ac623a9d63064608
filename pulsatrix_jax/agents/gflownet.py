"""A GFlowNet (Bengio et al. 2021): a policy that stops at each cell in proportion to its reward."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

import pulsatrix_jax as pj
from pulsatrix_jax import checks
from pulsatrix_jax.agents.kit import (
    MLP,
    Agent,
    Metrics,
    Optimizer,
    apply_network,
    compiled_learn,
    computing_in,
    flat_adam,
    init_network,
    init_optimizer,
    optimizer_step,
)

OBJECTIVES = ("trajectory-balance", "detailed-balance", "subtrajectory-balance")
MAX_SCORED_CELLS = 2**20


class GFlowNetState(struct.PyTreeNode):
    key: Array
    params: optax.Params
    optimizer_state: optax.OptState


class GFlowNet(Agent):
    """A GFlowNet on HyperGrid, with a uniform backward policy. It is a sampler, never greedy."""

    env: pj.HyperGrid
    learning_rate: float = 5e-3
    """The optimizer's step size for the network."""
    log_z_learning_rate: float = 0.1
    """The optimizer's step size for log Z, under trajectory balance."""
    epsilon: float = 0.02
    """The probability of a uniformly random move in training."""
    lambda_: float = 0.9
    """Under sub-trajectory balance, the factor by which each further step lowers a weight."""
    max_grad_norm: float = 10.0
    """Gradients are clipped to this global norm."""
    anneal: float = 1.0
    """A linear schedule: the learning rates end at `1 - anneal` times their start."""
    objective: str = struct.field(pytree_node=False, default="trajectory-balance")
    """One of trajectory-balance, detailed-balance and subtrajectory-balance."""
    num_envs: int = struct.field(pytree_node=False, default=16, kw_only=True)
    """Episodes per update."""
    hidden_sizes: tuple[int, ...] = struct.field(pytree_node=False, default=(64, 64))
    """The layers of the default network."""
    optimizer: Optimizer = struct.field(pytree_node=False, default=flat_adam, kw_only=True)
    """A function from the learning rate to an optax transformation, such as `optax.adamw`."""
    compute_dtype: str = struct.field(pytree_node=False, default="float32", kw_only=True)
    """What the networks compute in: float32 or bfloat16. Parameters are always float32."""
    network: nn.Module | None = struct.field(pytree_node=False, default=None)
    """Maps `[n, ndim, side_length]` one-hot cells to `[n, ndim + 2]`: logits, then a log flow."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(
            self, "objective", checks.match_name("objective", self.objective, OBJECTIVES)
        )

    @property
    def steps_per_update(self) -> int:
        """Every episode is simulated, and counted, at the length of the longest possible one."""
        return self.num_envs * self.env.longest_episode

    @property
    def flow_network(self) -> nn.Module:
        """The given `network`, or the default."""
        default = MLP(self.env.action_dim + 1, self.hidden_sizes, nn.leaky_relu, 0.01)
        return computing_in(self.compute_dtype, self.network or default)

    def check(self) -> None:
        super().check()
        if not isinstance(self.env, pj.HyperGrid) or self.env.max_steps is not None:
            raise ValueError("env: GFlowNet needs a HyperGrid with no time limit")
        checks.check_positive(r0=self.env.r0)  # The losses take the logarithm of every reward.
        checks.check_fraction(epsilon=self.epsilon, lambda_=self.lambda_, anneal=self.anneal)
        checks.check_threshold(max_grad_norm=self.max_grad_norm)
        checks.check_non_negative(
            learning_rate=self.learning_rate, log_z_learning_rate=self.log_z_learning_rate
        )

    def check_run(self, total_steps: int) -> None:
        checks.check_positive(learning_rate=self.learning_rate)

    def encode(self, cells: Array) -> Array:
        """Turn cells into the network's input.

        Args:
            cells: `[*batch, ndim]`.

        Returns:
            One-hot coordinates `[n, ndim, side_length]`, with the batch flattened.
        """
        rows = cells.reshape(-1, self.env.ndim).astype(jnp.int32)
        return jax.nn.one_hot(rows, self.env.side_length, dtype=jnp.float32)

    def initial_state(self, key: Array) -> GFlowNetState:
        key, params_key = pj.fast_split(key)
        network = init_network(self.flow_network, params_key, self.encode(jnp.zeros(self.env.ndim)))
        params = {"network": network, "log_z": jnp.float32(0)}
        optimizer_state = {
            name: init_optimizer(self.optimizer, params[name], rate)
            for name, rate in self._rates.items()
        }
        return GFlowNetState(key, params, optimizer_state)

    def forward(
        self, params: optax.Params, cells: Array, **mode: Any
    ) -> tuple[pj.Categorical, Array]:
        """Run the network.

        Args:
            params: A state's.
            cells: `[*batch, ndim]`.
            **mode: The `key` and `train` of `apply_network`.

        Returns:
            `(forward policy, log flows)`, each over `[*batch]`.
        """
        cells, width = checks.as_array("cells", cells), self.env.action_dim + 1
        outputs = apply_network(
            self.flow_network, params["network"], width, self.encode(cells), **mode
        )
        outputs = outputs.reshape(*cells.shape[:-1], width)
        logits, log_flows = outputs[..., :-1], outputs[..., -1]
        return pj.Categorical(logits, self.env.valid_actions_mask(cells)), log_flows

    def act(
        self, key: Array, state: GFlowNetState, observations: pj.PyTree, greedy: bool = True
    ) -> pj.PyTree:
        return self.forward(state.params, observations)[0].sample(key)

    def log_z(self, state: GFlowNetState) -> Array:
        """Give the learned log of the total reward.

        Args:
            state: One seed's state.

        Returns:
            A scalar.
        """
        if self.objective == "trajectory-balance":
            return state.params["log_z"]
        return self.forward(state.params, jnp.zeros(self.env.ndim))[1]

    def distribution(self, state: GFlowNetState) -> Array:
        """Give the exact probability of stopping at each cell.

        Args:
            state: One seed's state.

        Returns:
            An array of shape `(side_length,) * ndim`.
        """
        return self.env.final_cell_distribution(
            self.forward(state.params, self.env.cells())[0].probs
        )

    def scores(self, state: GFlowNetState) -> Metrics:
        scores = {"log_z": self.log_z(state)}
        if self.env.side_length**self.env.ndim <= MAX_SCORED_CELLS:
            gaps = self.distribution(state) - self.env.target_distribution()
            scores["total_variation"] = abs(gaps).sum() / 2
        return scores

    def loss(
        self, params: optax.Params, steps: pj.Transition, mask: Array, key: Array | None = None
    ) -> Array:
        """Compute the `objective`.

        Args:
            params: What is differentiated.
            steps: Padded episodes, with leaves `[num_steps, num_envs, ...]`.
            mask: The real steps, `[num_steps, num_envs]`.
            key: The network's randomness.

        Returns:
            Its mean over the episodes.
        """
        policy, log_flows = self.forward(params, steps.observation, key=key, train=True)
        episodes: dict[str, Any] = {
            "forward_log_probs": policy.log_prob(steps.action),
            "backward_log_probs": self.env.backward_log_prob(steps.next_observation, steps.action),
            "log_rewards": jnp.log(steps.reward.sum(0)),
            "mask": mask,
        }
        if self.objective == "trajectory-balance":
            return pj.trajectory_balance_loss(log_z=params["log_z"], **episodes).mean()
        if self.objective == "detailed-balance":
            return pj.detailed_balance_loss(log_flows=log_flows, **episodes).mean()
        return pj.subtrajectory_balance_loss(
            log_flows=log_flows, lambda_=self.lambda_, **episodes
        ).mean()

    def update(self, state: GFlowNetState, progress: pj.Scalar) -> tuple[GFlowNetState, Metrics]:
        key, sample_key, network_key = pj.fast_split(state.key, 3)

        def mixture(cells: Array) -> pj.Categorical:
            policy = self.forward(state.params, cells, key=network_key)[0]
            uniform = policy.replace(logits=jnp.zeros_like(policy.logits))
            return pj.Categorical(
                jnp.log((1 - self.epsilon) * policy.probs + self.epsilon * uniform.probs)
            )

        steps, _, _ = pj.sample_episodes(
            sample_key,
            self.envs,
            lambda noise, cells: (mixture(cells).sample_from(noise), None),
            self.env.longest_episode,
            noise=mixture(jnp.zeros((self.num_envs, self.env.ndim))).noise,
        )
        state, metrics = self.learn(state.replace(key=key), steps, progress)
        return state, {"episode_return": steps.reward.sum(0).mean(), **metrics}

    @compiled_learn
    def learn(
        self, state: GFlowNetState, steps: pj.Transition, progress: pj.Scalar = 0.0
    ) -> tuple[GFlowNetState, Metrics]:
        """Learn from the first episode of each environment, which must be whole.

        Args:
            state: One seed's state.
            steps: With leaves `[num_steps, num_envs, ...]`, as `sample_episodes` gives them.
            progress: The fraction of the run that is done.

        Returns:
            `(state, metrics)`. The loss is infinite if an episode lacks its start or its stop.
        """
        key, network_key = pj.fast_split(state.key)
        mask = jnp.arange(len(steps.reward))[:, None] <= steps.terminated.argmax(0)[None]
        is_whole = steps.terminated.any(0) & (steps.observation[0] == 0).all(-1)
        steps = steps.replace(reward=jnp.where(mask & is_whole[None], steps.reward, 0))
        loss, grads = jax.value_and_grad(self.loss)(state.params, steps, mask, network_key)
        params, optimizer_state, scale = {}, {}, 1 - self.anneal * progress
        for name, rate in self._rates.items():
            params[name], optimizer_state[name] = optimizer_step(
                self.optimizer,
                state.params[name],
                state.optimizer_state[name],
                grads[name],
                scale * rate,
                self.max_grad_norm,
            )
        state = GFlowNetState(key, params, optimizer_state)
        return state, {"loss": loss, "log_z": self.log_z(state)}

    @property
    def _rates(self) -> dict[str, float]:
        return {"network": self.learning_rate, "log_z": self.log_z_learning_rate}
