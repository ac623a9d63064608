"""What the single and the vector export share: checks made on the host."""

from typing import Any

import numpy as np

from pulsatrix_jax.core import checks
from pulsatrix_jax.core.spaces import ArraySpace
from pulsatrix_jax.core.types import Shape
from pulsatrix_jax.envs.base import Environment
from pulsatrix_jax.envs.tasks.hypergrid import HyperGrid

METADATA: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 30}


def metadata(env: Environment) -> dict[str, Any]:
    """A dict for one export alone, since Gymnasium's vector environments write to it."""
    return METADATA | {"render_modes": ["rgb_array"] if env.can_render else []}


def check_render_mode(env: Environment, render_mode: str | None) -> str | None:
    """Return a mode that we can render in."""
    if render_mode not in (None, *METADATA["render_modes"]):
        raise ValueError(f"render_mode: expected 'rgb_array' or None, got {render_mode!r}")
    if render_mode and not env.can_render:
        raise ValueError(f"render_mode: {type(env).__name__} has no method draw(physics)")
    return render_mode


def read_options(options: dict[str, Any] | None, *known: str) -> list[Any]:
    """Return the value, or None, of each known option of `reset`."""
    options = options or {}
    if unknown := [name for name in options if name not in known]:
        raise ValueError(f"options: expected only {' or '.join(known)}, got {unknown[0]!r}")
    return [options.get(name) for name in known]


def check_initial_states(env: Environment, name: str, states: Any, batch_shape: Shape) -> Any:
    """Return the input of `reset_to` as an array, if there is one."""
    if states is not None:
        states = env.observation_space.check_shape(name, states, batch_shape)
        env.check_initial_states(states)
    return states


def draw_words(generator: np.random.Generator, batch_shape: Shape = ()) -> np.ndarray:
    """The words of keys, from a generator that Gymnasium seeds."""
    return generator.integers(2**32, size=(*batch_shape, 2), dtype=np.uint32)


class ActionCheck:
    """Checks actions with NumPy, so that bad ones raise and the compiled step need not say why."""

    def __init__(self, env: Environment, batch_shape: Shape, fallback_action: int | None) -> None:
        self._space, self._batch_shape = env.action_space, batch_shape
        self._choices = env.action_dim if env.is_discrete else 0
        first = self._space.parts[0]
        is_plain = first is self._space and (self._choices or first.dtype == np.float32)
        self._plain_shape = (*batch_shape, *first.shape) if is_plain else None
        inner = env
        while isinstance(getattr(inner, "env", None), Environment):
            inner = inner.env  # type: ignore[attr-defined]
        if fallback_action is not None:
            if not env.has_mask:
                raise ValueError(f"fallback_action: {type(env).__name__} masks no action")
            fallback_action = checks.check_size(
                "fallback_action", fallback_action, 0, self._choices - 1
            )
        elif isinstance(inner, HyperGrid) and self._choices == inner.action_dim:
            fallback_action = inner.ndim
        self._fallback = fallback_action

    def __call__(self, actions: Any, masks: np.ndarray | None) -> Any:
        """Return the actions in 32 bits, with the fallback for those masked out."""
        if self.plainly_valid(actions):
            actions = np.array(actions, np.int32 if self._choices else np.float32)
        else:
            actions = self._space.map(_narrowed, actions, "action")
            actions, _ = self._space.check_actions(actions, self._batch_shape)
            actions = self._space.map(
                lambda _, part, x: x.astype(np.int32) if part.choices else x, actions
            )
        if masks is None or (allowed := _allowed(actions, masks)).all():
            return actions
        if self._fallback is not None:
            actions = np.where(allowed, actions, np.int32(self._fallback))
            allowed = _allowed(actions, masks)
        if not allowed.all():
            raise ValueError(
                f"action: expected one not masked out, got {actions[~allowed][0]}; "
                'read info["action_mask"], or give a fallback_action that is always allowed'
            )
        return actions

    def plainly_valid(self, actions: Any) -> bool:
        """The usual cases, at a fraction of the cost of the full check."""
        if not isinstance(actions, int | np.ndarray | np.generic):
            return False
        if (actions := np.asarray(actions)).shape != self._plain_shape:
            return False
        if not self._choices:
            return actions.dtype == np.float32 and bool(np.isfinite(actions).all())
        if actions.dtype.kind != "i":
            return False
        if not actions.shape:
            return 0 <= actions.item() < self._choices
        return actions.min() >= 0 and actions.max() < self._choices


def _narrowed(name: str, space: ArraySpace, actions: Any) -> np.ndarray:
    array = np.asarray(checks.view_array(name, actions))
    with np.errstate(over="ignore"):
        return array.astype(np.float32) if np.dtype(space.dtype).kind == "f" else array


def _allowed(actions: np.ndarray, masks: np.ndarray) -> np.ndarray:
    return (masks[np.arange(len(actions)), actions] if actions.shape else masks[actions]) != 0
