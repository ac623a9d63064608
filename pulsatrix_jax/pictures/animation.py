"""One episode as an animation, for a notebook or a GIF. Encoding needs the `plot` extra."""

import base64
import dataclasses
import functools
import io
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from pulsatrix_jax.agents.base import Agent, State, check_agent, check_state
from pulsatrix_jax.core import checks
from pulsatrix_jax.core.extras import require
from pulsatrix_jax.core.spaces import ArraySpace
from pulsatrix_jax.core.tuning.random import fast_split
from pulsatrix_jax.core.types import PyTree
from pulsatrix_jax.envs.base import Environment, EnvState, check_fields
from pulsatrix_jax.envs.canvas import Canvas
from pulsatrix_jax.envs.rollout import Policy
from pulsatrix_jax.storage.files import write_atomically

__all__ = ["Animation", "Canvas", "animate", "animate_agent", "check_can_animate"]

MAX_BYTES = 2**27  # For all frames together, before they are encoded.
SHORTEST_FRAME = 0.02  # In seconds. Browsers stretch any shorter frame to 0.1.
LONGEST_FRAME = 600.0  # A GIF stores a duration as 16 bits, in hundredths of a second.
FINAL_PAUSE = 0.6


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Animation:
    """Frames that play in a loop. As the last value of a notebook's cell, it shows inline."""

    frames: np.ndarray
    """uint8 `[count, height, width, 3]`."""
    frame_seconds: float = 0.04
    """How long each frame shows. A GIF rounds it to a hundredth, and to at least 0.02."""
    length: int | None = None
    """The steps of the episode that it shows."""
    total_reward: float | None = None
    """Their rewards' sum; NaN if the last action was invalid."""

    def __post_init__(self) -> None:
        frames = np.asarray(self.frames)
        if frames.dtype != np.uint8 or frames.shape[3:] != (3,) or not frames.size:
            raise ValueError(
                "frames: expected uint8 of shape (count, height, width, 3), "
                f"got {frames.dtype} of shape {frames.shape}"
            )
        checks.check_positive(frame_seconds=self.frame_seconds)
        object.__setattr__(self, "frames", frames)

    def gif(self, comment: bytes = b"") -> bytes:
        """Encode the frames as a looping GIF, which pauses on the last one.

        Args:
            comment: Stored in the file's comment field.

        Returns:
            The bytes of the file.
        """
        image = require("PIL.Image", "plot")
        exact = image.Quantize.MEDIANCUT  # It keeps up to 256 colours as they are.
        first, *rest = (image.fromarray(frame).quantize(method=exact) for frame in self.frames)
        seconds = np.full(len(self.frames), self.frame_seconds, float)
        seconds[-1] += FINAL_PAUSE
        durations = [10 * round(100 * s) for s in seconds.clip(SHORTEST_FRAME, LONGEST_FRAME)]
        file = io.BytesIO()
        duration = durations if rest else durations[0]
        first.save(
            file,
            "GIF",
            save_all=True,
            append_images=rest,
            duration=duration,
            loop=0,
            comment=comment,
        )
        return file.getvalue()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a GIF, atomically: an existing file is replaced only once the new one is whole.

        Args:
            path: A name that ends in ".gif", in a folder that exists.
        """
        path = Path(path).expanduser()
        if path.suffix.lower() != ".gif":
            raise ValueError(f"path: expected a name that ends in .gif, got {str(path)!r}")
        if not path.parent.is_dir():
            raise FileNotFoundError(f"path: there is no folder {str(path.parent)!r}")
        write_atomically(path, self.gif())

    def __repr__(self) -> str:
        count, height, width, _ = self.frames.shape
        steps = "" if self.length is None else f"; {self.length:,} steps"
        reward = "" if self.total_reward is None else f"; return {self.total_reward:.4g}"
        return f"Animation({count:,} frames of {width} x {height}{steps}{reward})"

    def _repr_html_(self) -> str:
        data = base64.b64encode(self.gif()).decode()
        return f'<img src="data:image/gif;base64,{data}" alt="{self!r}">'


def check_can_animate(env: Environment) -> None:
    """Raise `ValueError` if `env` cannot be drawn, or `ImportError` if Pillow is missing.

    It compiles nothing, so it is cheap enough to call before training.

    Args:
        env: The environment.
    """
    _frame_shape(env)
    require("PIL.Image", "plot")


def animate(
    key: Array,
    env: Environment,
    policy: Policy,
    *,
    max_steps: int = 1000,
    max_frames: int = 251,
    steps_per_second: float | None = None,
) -> Animation:
    """Play one episode of a policy, and render it.

    The first and last states are always shown, and those between are thinned to fit `max_frames`
    and 128 MiB.

    Args:
        key: A random key.
        env: An environment that has a `draw`.
        policy: Maps `(key, observations)` to `(actions, extras)`, on batches of 1.
        max_steps: The step at which to stop, if the episode has not ended.
        max_frames: The most frames to keep, at least 2.
        steps_per_second: The playback speed. If the environment has a `time_step`, the default is
            real time but at least 15; otherwise an episode takes about 3 seconds, at 3 to 50.

    Returns:
        The animation.
    """
    if not callable(policy):
        raise ValueError(f"policy: expected a function of (key, observations), got {policy!r:.80}")
    forgetful = Partial(_forgetfully, Partial(policy))
    return _animate(key, env, forgetful, None, max_steps, max_frames, steps_per_second)


def _animate(
    key: Array,
    env: Environment,
    policy: Partial,
    memory: PyTree,
    max_steps: int = 1000,
    max_frames: int = 251,
    steps_per_second: float | None = None,
) -> Animation:
    """Play `policy(key, observations, memory, starts) -> (actions, memory)`."""
    shape, max_steps = _frame_shape(env), checks.check_size("max_steps", max_steps)
    max_frames = checks.check_size("max_frames", max_frames, low=2)
    max_frames = max(2, min(max_frames, MAX_BYTES // math.prod(shape)))
    if steps_per_second is not None:
        checks.check_positive(steps_per_second=steps_per_second)

    key, reset_key = fast_split(key)
    play = _Play(key, *env.reset(reset_key), memory, jnp.asarray(False))
    advance = functools.partial(_advance, env, policy)
    # The episode is played twice, so that only the states that become frames are ever kept.
    length = int(advance(play, max_steps).state.episode.length)
    step_seconds = _step_seconds(env, length) if steps_per_second is None else 1 / steps_per_second
    stride = max(math.ceil(length / (max_frames - 1)), math.ceil(SHORTEST_FRAME / step_seconds))

    stops = [*range(0, length, stride), length]
    frames = np.empty((len(stops), *shape), np.uint8)
    for index, stop in enumerate(stops):
        play = advance(play, stop)
        frames[index] = env.render(play.state)
    episode = play.state.episode
    return Animation(
        frames, stride * step_seconds, int(episode.length), float(episode.total_reward)
    )


def animate_agent(
    key: Array, agent: Agent, state: State, *, greedy: bool = True, **options: Any
) -> Animation:
    """Play one episode of an agent in its environment, and render it.

    Args:
        key: A random key.
        agent: The agent.
        state: Its state, of one seed.
        greedy: Whether to take the greedy actions, or sample them.
        **options: `max_steps`, `max_frames` and `steps_per_second`, as for `animate`.

    Returns:
        The animation.
    """
    check_agent(agent)
    check_state(state)
    policy = Partial(_act_greedily if greedy else _act_at_random, agent, state)
    return _animate(key, agent.env, policy, agent.initial_memory(state, 1), **options)


def _act_greedily(agent: Agent, state: State, key: Array, *seen: PyTree) -> tuple[PyTree, PyTree]:
    return agent.act_with_memory(key, state, *seen, True)  # type: ignore[call-arg]


def _act_at_random(agent: Agent, state: State, key: Array, *seen: PyTree) -> tuple[PyTree, PyTree]:
    return agent.act_with_memory(key, state, *seen, False)  # type: ignore[call-arg]


def _forgetfully(
    policy: Policy, key: Array, observations: PyTree, *_: PyTree
) -> tuple[PyTree, None]:
    return checks.check_outputs("policy", policy(key, observations), "actions", "extras")[0], None


class _Play(NamedTuple):
    key: Array
    state: EnvState
    observation: PyTree
    memory: PyTree
    done: Array


@jax.jit
def _advance(
    env: Environment, policy: Callable[..., tuple[PyTree, PyTree]], play: _Play, stop: Array
) -> _Play:
    """Play on until the episode ends or has `stop` steps."""

    def step(play: _Play) -> _Play:
        key, policy_key, step_key = fast_split(play.key, 3)
        observations = jax.tree.map(lambda x: x[None], play.observation)
        starts = (play.state.episode.length == 0)[None]
        actions, memory = policy(policy_key, observations, play.memory, starts)
        action = env.action_space.map(_only_row, actions, "actions")
        state, result = env.step(step_key, play.state, action)
        return _Play(key, state, result.observation, memory, result.done)

    return lax.while_loop(lambda p: ~p.done & (p.state.episode.length < stop), step, play)


def _only_row(name: str, space: ArraySpace, actions: ArrayLike) -> Array:
    array = checks.as_array(name, actions)
    if array.shape[:1] != (1,):
        raise ValueError(
            f"policy: expected one action for one row of observations, got shape "
            f"{array.shape}; size the batch by len(observations)"
        )
    return array[0]


def _frame_shape(env: Environment) -> tuple[int, ...]:
    check_fields(env)
    return jax.eval_shape(lambda: env.render(env.reset(jax.random.key(0))[0])).shape


def _step_seconds(env: Any, length: int) -> float:
    while env is not None:
        if isinstance(time_step := getattr(env, "time_step", None), float) and time_step > 0:
            return min(time_step, 1 / 15)
        env = getattr(env, "env", None)
    return min(max(3 / length, 1 / 50), 0.3)  # A short episode is slowed to be followed by eye.
