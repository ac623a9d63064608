"""Adam (Kingma and Ba 2015) with gradient clipping, for learning rates that are traced."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from pulsatrix_jax.core import checks
from pulsatrix_jax.core.counters import saturating_add
from pulsatrix_jax.core.shards import shard_mean
from pulsatrix_jax.core.trees import widen

B1, B2, EPSILON = 0.9, 0.999, 1e-5


def adam_state(params: optax.Params) -> optax.OptState:
    """The optimizer's state before its first step."""
    return optax.scale_by_adam().init(_flatten(params)[0])


def adam_step(
    params: optax.Params,
    state: optax.OptState,
    grads: optax.Updates,
    learning_rate: Any,
    max_grad_norm: Any,
) -> tuple[optax.Params, optax.OptState]:
    """Average `grads` over any shards, scale them down to a norm of `max_grad_norm`, and step."""
    # The moments are flat, so each takes one kernel, and every division is made once, on scalars.
    # The same steps from optax write three more copies of the parameters.
    checks.check_threshold(max_grad_norm=max_grad_norm)
    flat, unflatten = _flatten(grads)
    flat = shard_mean(flat)
    norm = jnp.linalg.norm(flat)
    flat *= jnp.where(norm <= max_grad_norm, 1, max_grad_norm / norm).astype(flat.dtype)
    mu, nu = B1 * state.mu + (1 - B1) * flat, B2 * state.nu + (1 - B2) * flat**2
    count = saturating_add(state.count, 1)
    mu_scale, nu_scale = 1 / (1 - jnp.array([B1, B2], flat.dtype) ** count.astype(flat.dtype))

    def step(value: Array, mu: Array, nu: Array) -> Array:
        change = learning_rate * mu_scale * mu / (jnp.sqrt(nu_scale * nu) + EPSILON)
        return (widen(value) - change).astype(value.dtype)

    params = jax.tree.map(step, params, unflatten(mu), unflatten(nu))
    return params, optax.ScaleByAdamState(count, mu, nu)


def _flatten(tree: optax.Params) -> tuple[Array, Callable[[Array], optax.Params]]:
    # In bfloat16, B2 would round to 1.
    return ravel_pytree(jax.tree.map(widen, tree))
