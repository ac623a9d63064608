"""All that a recipe is built from. The same names are in `pj.agents`, beside the recipes."""

from pulsatrix_jax.agents.acting import Behavior, action_masks, sample_rollout, sampling
from pulsatrix_jax.agents.actor_critic import ActorCritic
from pulsatrix_jax.agents.base import Agent
from pulsatrix_jax.agents.learning import compiled_learn
from pulsatrix_jax.agents.off_policy import OffPolicyAgent, OffPolicyState
from pulsatrix_jax.core.types import Metrics
from pulsatrix_jax.networks.calls import apply_network, computing_in, init_network
from pulsatrix_jax.networks.convolution import ConvNet
from pulsatrix_jax.networks.encoder import Encoded, default_network, with_encoder
from pulsatrix_jax.networks.heads import action_distribution, flatten_actions, unflatten_actions
from pulsatrix_jax.networks.mlp import MLP
from pulsatrix_jax.networks.optimizer import (
    Optimizer,
    adam_state,
    adam_step,
    flat_adam,
    init_optimizer,
    optimizer_step,
)

__all__ = [
    "MLP",
    "ActorCritic",
    "Agent",
    "Behavior",
    "ConvNet",
    "Encoded",
    "Metrics",
    "OffPolicyAgent",
    "OffPolicyState",
    "Optimizer",
    "action_distribution",
    "action_masks",
    "adam_state",
    "adam_step",
    "apply_network",
    "compiled_learn",
    "computing_in",
    "default_network",
    "flat_adam",
    "flatten_actions",
    "init_network",
    "init_optimizer",
    "optimizer_step",
    "sample_rollout",
    "sampling",
    "unflatten_actions",
    "with_encoder",
]
