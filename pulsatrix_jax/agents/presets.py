"""Tuned settings for each suitable pair of agent and environment."""

from typing import Any, NamedTuple

from pulsatrix_jax.agents.base import Agent
from pulsatrix_jax.agents.dqn import DQN
from pulsatrix_jax.agents.gflownet import GFlowNet
from pulsatrix_jax.agents.impala import IMPALA
from pulsatrix_jax.agents.ppo import PPO
from pulsatrix_jax.agents.sac import SAC
from pulsatrix_jax.core.checks import match_name
from pulsatrix_jax.envs.registry import environment_name, make

AGENTS: dict[str, type[Agent]] = {
    "ppo": PPO,
    "dqn": DQN,
    "sac": SAC,
    "impala": IMPALA,
    "gflownet": GFlowNet,
}


class Preset(NamedTuple):
    """An agent, and the steps that it needs."""

    agent: Agent
    total_steps: int


_PPO_CARTPOLE = {
    "learning_rate": 1e-3,
    "gamma": 0.98,
    "gae_lambda": 0.8,
    "anneal": 1.0,
    "num_steps": 32,
    "num_epochs": 20,
    "num_minibatches": 1,
}

# agent -> environment -> (total_steps, the settings that differ from the agent's defaults)
SETTINGS: dict[str, dict[str, tuple[int, dict[str, Any]]]] = {
    "ppo": {
        "cartpole": (100_000, _PPO_CARTPOLE),
        "continuous-cartpole": (100_000, _PPO_CARTPOLE),
        "hypergrid": (
            100_000,
            {"learning_rate": 1e-3, "entropy_weight": 0.05, "anneal": 1.0, "num_steps": 32},
        ),
    },
}


def pair_names(agent: str, env: str) -> tuple[str, str]:
    """Return our names for a pair that has a preset."""
    agent, env = match_name("agent", agent, AGENTS), environment_name(env)
    if env not in SETTINGS[agent]:
        suitable = ", ".join(name for name, envs in SETTINGS.items() if env in envs)
        raise ValueError(f"{agent} does not suit {env}; choose from {suitable}")
    return agent, env


def preset(agent: str, env: str) -> Preset:
    """Return the tuned `(agent, total_steps)` for a pair of names, such as "ppo" and "cartpole"."""
    agent, env = pair_names(agent, env)
    total_steps, settings = SETTINGS[agent][env]
    return Preset(AGENTS[agent](make(env), **settings), total_steps)
