"""Adam with gradient clipping, for learning rates that are traced."""

from typing import Any

import optax


def _adam(learning_rate: Any, max_grad_norm: Any) -> optax.GradientTransformation:
    # On one flat vector, a step launches a few kernels in place of a few per array.
    clip = optax.clip_by_global_norm(max_grad_norm)
    return optax.flatten(optax.chain(clip, optax.adam(learning_rate, eps=1e-5)))


def adam_state(params: optax.Params) -> optax.OptState:
    """The optimizer's state before its first step."""
    return _adam(0.0, 0.0).init(params)


def adam_step(
    params: optax.Params,
    state: optax.OptState,
    grads: optax.Updates,
    learning_rate: Any,
    max_grad_norm: Any,
) -> tuple[optax.Params, optax.OptState]:
    """Scale `grads` down to a global norm of `max_grad_norm`, and take one step."""
    updates, state = _adam(learning_rate, max_grad_norm).update(grads, state)
    return optax.apply_updates(params, updates), state
