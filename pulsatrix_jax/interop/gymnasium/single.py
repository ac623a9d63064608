"""One of our environments as a `gymnasium.Env`."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from pulsatrix_jax.core.types import PyTree
from pulsatrix_jax.envs.base import Environment, EnvState, check_fields
from pulsatrix_jax.interop.gymnasium import host
from pulsatrix_jax.interop.gymnasium.spaces import as_element, export_space
from pulsatrix_jax.interop.gymnasium.steps import MASK, Carry, Report, compiled_steps


class GymnasiumEnv(gymnasium.Env):
    """Any `Environment` behind Gymnasium's interface, with NumPy arrays in and out.

    An environment with a mask gives `info["action_mask"]`.

    Args:
        env: The environment.
        render_mode: "rgb_array" or None.
        fallback_action: Replaces a masked-out action; for HyperGrid it defaults to the stop.
            Without one, such an action raises `ValueError`.
    """

    metadata = host.METADATA

    def __init__(
        self,
        env: Environment,
        render_mode: str | None = None,
        *,
        fallback_action: int | None = None,
    ) -> None:
        check_fields(env)
        self.metadata = host.metadata(env)
        self.render_mode = host.check_render_mode(env, render_mode)
        self.observation_space = export_space(env.observation_space)
        self.action_space = export_space(env.action_space)
        self._check_action = host.ActionCheck(env, (), fallback_action)
        self._steps = compiled_steps(env, None, AutoresetMode.DISABLED)
        self._carry: Carry | None = None
        self._mask: np.ndarray | None = None

    @property
    def environment(self) -> Environment:
        """The environment that was exported."""
        return self._steps.env

    @property
    def state(self) -> EnvState:
        """Its current state."""
        return self._started().state

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[PyTree, dict[str, Any]]:
        """Start an episode.

        Args:
            seed: Reseeds the environment's generator.
            options: `{"initial_state": state}` starts there, as `reset_to` does, and not at random.

        Returns:
            `(observation, info)`.
        """
        (start,) = host.read_options(options, "initial_state")
        start = host.check_initial_states(self.environment, "initial_state", start, ())
        super().reset(seed=seed)
        self._carry, report = self._steps.reset(host.draw_words(self.np_random), start)
        observation, _, info = self._read(report)
        return observation, info

    def step(self, action: PyTree) -> tuple[PyTree, float, bool, bool, dict[str, Any]]:
        """Take one action.

        Args:
            action: An element of `action_space`.

        Returns:
            `(observation, reward, terminated, truncated, info)`.
        """
        self._carry, report, _ = self._steps.step(
            self._started(), self._check_action(action, self._mask)
        )
        observation, (reward, terminated, truncated), info = self._read(report)
        return observation, reward, bool(terminated), bool(truncated), info

    def render(self) -> Any:
        """Draw the current state.

        Returns:
            A uint8 image `[height, width, 3]`, or None without a `render_mode`.
        """
        return np.array(self.environment.render(self.state)) if self.render_mode else None

    def _started(self) -> Carry:
        if self._carry is None:
            raise gymnasium.error.ResetNeeded("call reset before step or render")
        return self._carry

    def _read(self, report: Report) -> tuple[PyTree, list[float], dict[str, Any]]:
        observation, signals = as_element(self.observation_space, report[0]), np.asarray(report[1])
        info: dict[str, Any] = {name: float(x) for name, x in report[2].items()}
        if len(signals) > MASK.start:
            self._mask = signals[MASK]
            info["action_mask"] = self._mask.astype(np.int8)  # As `Space.sample` wants its mask.
        return observation, signals[: MASK.start].tolist(), info
