"""The fields of each instance of a vector export, read and set through any wrappers."""

import dataclasses
from typing import Any

import jax
import numpy as np

from pulsatrix_jax.envs.base import Environment, check_fields
from pulsatrix_jax.envs.wrappers import Wrapper


def get_attribute(env: Environment, name: str) -> Any:
    """The attribute of the outermost layer that has one."""
    value = getattr(env, name, None)
    if value is None and isinstance(env, Wrapper):
        return get_attribute(env.env, name)
    return getattr(env, name)


def with_field(env: Environment, name: str, value: Any) -> Environment:
    """Replace the numeric field of the outermost layer that has one."""
    fields = [f.name for f in dataclasses.fields(env) if f.metadata.get("pytree_node", True)]
    if name in fields:
        check_fields(changed := env.replace(**{name: value}))
        return changed
    if isinstance(env, Wrapper):
        return env.replace(env=with_field(env.env, name, value))
    raise ValueError(f"name: expected one of {', '.join(fields)}, got {name!r}")


def stacked(envs: list[Environment]) -> Environment:
    """One environment with a row for each of these, on the device."""
    return jax.device_put(jax.tree.map(lambda *values: np.array(values), *envs))
