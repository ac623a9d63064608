"""Other libraries' environments as ours, and ours as Gymnasium's.

An adapter imports its package when it is built. The way out, and the collector for Gymnasium's
own environments, are in `pulsatrix_jax.interop.gymnasium`, which needs that package at import.
"""

from pulsatrix_jax.interop.gymnax import Gymnax
from pulsatrix_jax.interop.hosted import Gymnasium
from pulsatrix_jax.interop.mujoco import Brax, Playground

__all__ = ["Brax", "Gymnasium", "Gymnax", "Playground"]
