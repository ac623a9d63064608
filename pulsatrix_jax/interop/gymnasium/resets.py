"""Start new episodes in some instances of a vector environment, without spending a step."""

from typing import Any

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward, RecordEpisodeStatistics

from pulsatrix_jax.core.types import PyTree
from pulsatrix_jax.interop.gymnasium.vector import GymnasiumVectorEnv

# On a partial reset these raise, or forget the episodes of all instances.
_STATEFUL_WRAPPERS = NormalizeObservation, NormalizeReward, RecordEpisodeStatistics


def check_partial_resets(envs: VectorEnv) -> None:
    """Raise `ValueError` unless `reset_some` spares next-step mode its dummy step."""
    if envs.num_envs == 1:
        return
    layer = envs
    while isinstance(layer, VectorWrapper) and not isinstance(layer, _STATEFUL_WRAPPERS):
        layer = layer.env
    # Without shared memory, an asynchronous worker resets again in the step after a reset.
    is_async = isinstance(layer, AsyncVectorEnv) and layer.shared_memory
    if not (is_async or isinstance(layer, SyncVectorEnv | GymnasiumVectorEnv | CartPoleVectorEnv)):
        raise ValueError(
            f"envs: in next-step mode, this {type(layer).__name__} cannot reset some instances "
            "alone, so steps would be lost. Build it in same-step mode, or with "
            'gymnasium.make_vec(..., vectorization_mode="sync", wrappers=[...]), whose wrappers go '
            "round each instance"
        )


def reset_some(envs: VectorEnv, chosen: np.ndarray) -> PyTree:
    """Reset the `chosen` instances. Of the observations that it gives, only theirs are valid."""
    if chosen.all():
        return envs.reset()[0]
    core: Any = envs.unwrapped
    if not isinstance(envs.unwrapped, CartPoleVectorEnv):
        return envs.reset(options={"reset_mask": chosen.copy()})[0]
    # What `make_vec("CartPole-v1")` builds ignores the mask, so the others get their state back.
    state, steps = core.state, core.steps
    observations = envs.reset(options={"reset_mask": chosen.copy()})[0]
    core.state, core.steps = np.where(chosen, core.state, state), np.where(chosen, 0, steps)
    return observations
