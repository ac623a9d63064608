"""Learning recipes, one per file, built on the public primitives."""

from pulsatrix_jax.agents.base import Agent
from pulsatrix_jax.agents.networks import MLP
from pulsatrix_jax.agents.ppo import PPO
from pulsatrix_jax.agents.presets import preset

__all__ = ["MLP", "PPO", "Agent", "preset"]
