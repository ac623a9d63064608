"""Many instances of one of our environments as a Gymnasium vector environment."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space
from jax.typing import ArrayLike

from pulsatrix_jax.core import checks
from pulsatrix_jax.core.spaces import ArraySpace
from pulsatrix_jax.core.types import PyTree
from pulsatrix_jax.envs.base import Environment, EnvState, check_fields
from pulsatrix_jax.interop.gymnasium import host, instances
from pulsatrix_jax.interop.gymnasium.spaces import as_element, export_space
from pulsatrix_jax.interop.gymnasium.steps import (
    MASK,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Carry,
    Report,
    compiled_steps,
)

Info = dict[str, Any]


class GymnasiumVectorEnv(gymnasium.vector.VectorEnv):
    """Instances of any `Environment` as a Gymnasium vector env, stepped in one compiled call.

    An environment with a mask gives `info["action_mask"]`.

    Args:
        env: The environment.
        num_envs: The number of instances.
        render_mode: "rgb_array" or None.
        autoreset_mode: Any of Gymnasium's three, or its name.
        fallback_action: Replaces a masked-out action, as in `GymnasiumEnv`.
    """

    def __init__(
        self,
        env: Environment,
        num_envs: int,
        render_mode: str | None = None,
        *,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        fallback_action: int | None = None,
    ) -> None:
        check_fields(env)
        self.num_envs = checks.check_size("num_envs", num_envs)
        mode_name = str(getattr(autoreset_mode, "value", autoreset_mode))
        self.autoreset_mode = AutoresetMode(
            checks.match_name("autoreset_mode", mode_name, [mode.value for mode in AutoresetMode])
        )
        self.metadata = host.metadata(env) | {"autoreset_mode": self.autoreset_mode}
        self.render_mode = host.check_render_mode(env, render_mode)
        self.single_observation_space = export_space(env.observation_space)
        self.single_action_space = export_space(env.action_space)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._check_actions = host.ActionCheck(env, (self.num_envs,), fallback_action)
        self._steps = compiled_steps(env, self.num_envs, self.autoreset_mode)
        self._action_space = env.action_space
        self._instances = [env] * self.num_envs
        self._own_fields: Environment | None = None
        self._carry: Carry | None = None
        self._masks: np.ndarray | None = None
        self._ended = np.zeros(self.num_envs, bool)  # Episodes that wait for their reset.

    @property
    def environment(self) -> Environment:
        """The environment that was exported."""
        return self._steps.env

    @property
    def state(self) -> EnvState:
        """The instances' current states. Every leaf has `num_envs` rows."""
        return self._started().state

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: Info | None = None
    ) -> tuple[PyTree, Info]:
        """Start an episode in every instance, or in some.

        Args:
            seed: One number, or a number or None for each instance.
            options: "reset_mask", bools `[num_envs]`, picks the instances. They start at random,
                at their rows of "initial_states", or all at "initial_state".

        Returns:
            `(observations, info)`, with leaves `[num_envs, ...]`.
        """
        chosen, starts, start = host.read_options(
            options, "reset_mask", "initial_states", "initial_state"
        )
        rows = (self.num_envs,)
        if start is not None:
            starts = self.environment.observation_space.map(
                lambda _, __, x: np.stack([x] * self.num_envs), start
            )
        starts = host.check_initial_states(self.environment, "initial_states", starts, rows)
        if chosen is not None:
            chosen = np.asarray(checks.check_flags("reset_mask", chosen, rows))
        carry, report = self._steps.reset(self._words(seed), starts, self._own_fields)
        if chosen is None or chosen.all():
            self._ended[:] = False
        else:
            carry, report = self._steps.reset_some(carry, self._started(), chosen)
            self._ended &= ~chosen
        self._carry = carry
        observations, _, info = self._read(report)
        return observations, info

    def step(self, actions: PyTree) -> tuple[PyTree, np.ndarray, np.ndarray, np.ndarray, Info]:
        """Take one action in every instance.

        Args:
            actions: With leaves `[num_envs, ...]`.

        Returns:
            `(observations, rewards, terminated, truncated, info)`, with leaves `[num_envs, ...]`.
        """
        carry, masks = self._started(), self._masks
        if self.autoreset_mode == AutoresetMode.DISABLED and self._ended.any():
            raise gymnasium.error.ResetNeeded(
                f"the episodes of instances {np.flatnonzero(self._ended).tolist()} have ended; "
                'call reset(options={"reset_mask": terminated | truncated})'
            )
        if self._ended.any():  # The action of a step that only resets is ignored.
            masks = None if masks is None else np.where(self._ended[:, None], 1, masks)
            if not self._check_actions.plainly_valid(actions):
                actions = self._action_space.map(self._blanked, actions, "action")
        self._carry, report, following = self._steps.step(
            carry, self._check_actions(actions, masks)
        )
        observations, signals, info = self._read(report)
        terminated, truncated = signals[:, TERMINATED] != 0, signals[:, TRUNCATED] != 0
        done = terminated | truncated
        if following is None:
            self._ended = done
        elif done.any():
            final = _final_entries(observations, info, done)
            observations, _, info = self._read(following)
            info |= final
        return observations, signals[:, REWARD].astype(np.float64), terminated, truncated, info

    def render(self) -> Any:
        """Draw every instance.

        Returns:
            A tuple of uint8 images `[height, width, 3]`, or None without a `render_mode`.
        """
        if self.render_mode is None:
            return None
        states = jax.device_get(self.state)
        rows = (jax.tree.map(lambda x, i=i: x[i], states) for i in range(self.num_envs))
        return tuple(
            np.array(env.render(state)) for env, state in zip(self._instances, rows, strict=True)
        )

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every instance, or read an attribute.

        Args:
            name: The method or attribute.
            *args: Passed to a method.
            **kwargs: Passed to a method.

        Returns:
            One result for each instance.
        """
        if name == "render":
            return self.render() or (None,) * self.num_envs
        if name in ("observation_space", "action_space"):
            return (getattr(self, f"single_{name}"),) * self.num_envs
        if name in ("metadata", "render_mode", "spec"):
            return (getattr(self, name),) * self.num_envs
        values = (instances.get_attribute(env, name) for env in self._instances)
        return tuple(value(*args, **kwargs) if callable(value) else value for value in values)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Read an attribute of every instance.

        Args:
            name: The attribute, such as "gravity".

        Returns:
            One value for each instance.
        """
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set a numeric field of every instance.

        Args:
            name: The field, such as "gravity".
            values: One value for all, or a list or tuple of one for each.
        """
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        self._check_length("values", values)
        pairs = zip(self._instances, values, strict=True)
        changed = [instances.with_field(env, name, value) for env, value in pairs]
        self._instances, self._own_fields = changed, instances.stacked(changed)
        if self._carry is not None:
            self._carry = self._carry._replace(envs=self._own_fields)

    def _blanked(self, name: str, space: ArraySpace, actions: ArrayLike) -> np.ndarray:
        actions = np.array(checks.view_array(name, actions))
        if actions.shape[:1] == self._ended.shape:
            actions[self._ended] = 0
        return actions

    def _words(self, seed: Any) -> np.ndarray:
        """Each instance's key: a new one where it is seeded, else the one that it has."""
        is_one_seed = seed is not None and not np.iterable(seed)
        if is_one_seed:
            super().reset(seed=checks.check_size("seed", seed, 0, 2**128))
        if is_one_seed or self._carry is None:
            words = host.draw_words(self.np_random, (self.num_envs,))
        else:
            words = np.array(self._carry.words)
        if np.iterable(seed):
            self._check_length("seed", seed)
            for index, own in enumerate(seed):
                if own is not None:
                    generator = np.random.default_rng(checks.check_size("seed", own, 0, 2**128))
                    words[index] = host.draw_words(generator)
        return words

    def _check_length(self, name: str, values: Any) -> None:
        if len(values) != self.num_envs:
            raise ValueError(
                f"{name}: expected one for each of {self.num_envs} instances, got {len(values)}"
            )

    def _started(self) -> Carry:
        if self._carry is None:
            raise gymnasium.error.ResetNeeded("call reset, for all instances, first")
        return self._carry

    def _read(self, report: Report) -> tuple[PyTree, np.ndarray, Info]:
        observations, signals = as_element(self.observation_space, report[0]), np.asarray(report[1])
        info = {name: np.array(x, float) for name, x in report[2].items()}
        if signals.shape[1] > MASK.start:
            self._masks = signals[:, MASK]
            info["action_mask"] = self._masks.astype(np.int8)
        info |= {f"_{name}": np.ones(self.num_envs, bool) for name in info}
        return observations, signals, info


def _final_entries(observations: PyTree, info: Info, done: np.ndarray) -> Info:
    """What same-step mode adds to `info`, in the layout of Gymnasium's `SyncVectorEnv`."""
    final = np.full(len(done), None, object)
    for index in np.flatnonzero(done):
        final[index] = jax.tree.map(lambda x, i=index: x[i], observations)
    info = {name: (x.T * done).T for name, x in info.items()}
    return {
        "final_obs": final,
        "_final_obs": done.copy(),
        "final_info": info,
        "_final_info": done.copy(),
    }
