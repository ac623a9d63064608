"""The sets that observations and actions come from."""

from pulsatrix_jax.core.spaces.base import ArraySpace, Space
from pulsatrix_jax.core.spaces.box import Box
from pulsatrix_jax.core.spaces.discrete import Discrete, MultiDiscrete
from pulsatrix_jax.core.spaces.nested import Dict, Tuple

__all__ = ["ArraySpace", "Box", "Dict", "Discrete", "MultiDiscrete", "Space", "Tuple"]
