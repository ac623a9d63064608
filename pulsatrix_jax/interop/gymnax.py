"""gymnax's environments as ours, for its versions 0.0.9 and 1.x."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from pulsatrix_jax.core import checks, extras
from pulsatrix_jax.core.extras import default_promotion
from pulsatrix_jax.core.names import find_name
from pulsatrix_jax.core.spaces import Box, Dict, Discrete, Space, Tuple
from pulsatrix_jax.core.tuning.random import fast_key
from pulsatrix_jax.core.types import PyTree
from pulsatrix_jax.envs.base import Environment
from pulsatrix_jax.envs.task import Outcome
from pulsatrix_jax.interop.foreign import Source, conform, scalars, space_like

# In general an observation may be random, or need the action, so it is kept beside the state. These
# games draw theirs from the state alone, which costs less than carrying the image.
_GAMES = tuple(f"gymnax.environments.{name}" for name in ("minatar.", "misc.pong", "misc.snake"))
# These observe the clock, and their return is by definition that of a fixed number of steps. Every
# other task of gymnax's hides it, so its limit only cuts an episode short.
_FINITE_HORIZON = (
    "BernoulliBandit",
    "DiscountingChain",
    "GaussianBandit",
    "MetaMaze",
    "PointRobot",
)
_MNIST_FOLDER = Path("/tmp/mnist")


class GymnaxPhysics(NamedTuple):
    """gymnax's state, and its observation unless that can be derived."""

    state: PyTree
    observation: PyTree
    timed_out: Array | None = None
    """gymnax's own verdict, for a task that may not go by `max_steps_in_episode`."""
    measures: dict[str, Array] | None = None
    """The numbers in the latest step's `info`."""


class Gymnax(Environment):
    """A gymnax environment without its auto-reset. Build it with `make` or `wrap`.

    `params` are gymnax's own, and are leaves, so they can be vmapped. The time limit is their
    `max_steps_in_episode`, or the task's own rule, unless `max_steps` is given.
    """

    source: Source = struct.field(pytree_node=False)
    params: PyTree
    finite_horizon: bool | None = struct.field(pytree_node=False, default=None)
    """Whether gymnax's time limit is part of the task, and so terminates. None knows gymnax's."""

    @classmethod
    def names(cls) -> list[str]:
        """List the tasks.

        Returns:
            The names that `make` accepts.
        """
        return list(extras.require("gymnax", "gymnax").registered_envs)

    @classmethod
    def needs_download(cls, name: str) -> bool:
        """Say whether `make` would fetch files from the network.

        Args:
            name: One of `names()`.

        Returns:
            Whether it would.
        """
        return name == "MNISTBandit-bsuite" and len(list(_MNIST_FOLDER.glob("*-ubyte.gz"))) < 4

    @classmethod
    def make(
        cls,
        name: str,
        *,
        max_steps: int | None = None,
        finite_horizon: bool | None = None,
        **options: Any,
    ) -> Self:
        """Build an environment by its name.

        Args:
            name: One of `names()`, in any case.
            max_steps: Replaces the task's time limit.
            finite_horizon: Whether its own limit terminates. By default, true of five tasks.
            **options: Go to `gymnax.make`.

        Returns:
            The adapter.
        """
        name = find_name("gymnax environment", name, cls.names())
        with default_promotion(), jax.ensure_compile_time_eval():
            env, params = extras.require("gymnax", "gymnax").make(name, **options)
        return cls(Source.of(env, name, options), params, finite_horizon, max_steps=max_steps)

    @classmethod
    def wrap(
        cls,
        env: Any,
        params: PyTree = None,
        *,
        max_steps: int | None = None,
        finite_horizon: bool | None = None,
    ) -> Self:
        """Adapt an environment object.

        Args:
            env: A gymnax environment without gymnax's wrappers.
            params: Its `EnvParams`; by default its own.
            max_steps: Replaces the task's time limit.
            finite_horizon: Whether its own limit terminates. By default, true of five tasks.

        Returns:
            The adapter.
        """
        # gymnax's wrappers pass step_env through, so we would silently skip what they do.
        base = extras.require("gymnax.environments.environment", "gymnax").Environment
        if not isinstance(env, base):
            raise ValueError(
                "env: expected a gymnax environment without gymnax's wrappers, "
                f"got a {type(env).__name__}"
            )
        params = env.default_params if params is None else params
        return cls(Source.of(env), params, finite_horizon, max_steps=max_steps)

    @property
    def time_limit(self) -> int | Array | None:
        if self.max_steps is not None or self._has_horizon or self._has_own_limit:
            return self.max_steps
        return self.params.max_steps_in_episode

    @property
    def observation_space(self) -> Space:
        # Unbounded, since several of gymnax's tasks declare bounds that their observations break.
        return _observation_space(self.source, *_outline(self.params, self._batch_rank))

    @property
    def action_space(self) -> Space:
        def read(params: PyTree) -> Space:
            return _import_space(self.source, self.source.env.action_space(params))

        for _ in range(self._batch_rank):
            read = jax.vmap(read)
        with default_promotion(), checks.evaluate_if_concrete(self.params):
            return read(self.params)

    def check_parameters(self) -> None:
        if not hasattr(self.params, "max_steps_in_episode"):
            raise ValueError(
                f"params: expected the EnvParams of {self.source.name}, got {self.params!r:.80}"
            )
        checks.check_count(max_steps_in_episode=self.params.max_steps_in_episode)

    def initial_physics(self, key: Array) -> GymnaxPhysics:
        # Threefry is most of a reset's cost. A user's own task may have a sampler that needs it.
        if self._is_built_in:
            key = fast_key(key)
        with default_promotion():
            observation, state = self.source.env.reset_env(key, self.params)
        return self._physics(state, observation, False, dict.fromkeys(self._measure_names, 0))

    def dynamics(self, key: Array, physics: GymnaxPhysics, action: PyTree) -> Outcome:
        env, params = self.source.env, self.params
        action = self.action_space.map(
            lambda _, part, x: x.astype(int if part.choices else float), action
        )
        step = functools.partial(env.step_env, key, physics.state, action)
        with default_promotion():
            if hasattr(env, "is_truncated"):
                observation, state, reward, terminated, info = step(params)
                timed_out = env.is_truncated(state, params)
            else:
                # Before 1.0, `done` includes the time limit. Only a step without one tells whether
                # the task also ended there. Observations and rewards may read the limit, so they
                # come from a step that has it; the compiler merges what the two have in common.
                limit = jnp.maximum(params.max_steps_in_episode, physics.state.time + 1)
                observation, _, reward, _, info = step(params.replace(max_steps_in_episode=limit))
                endless = params.replace(max_steps_in_episode=checks.MAX_SIZE)
                _, state, _, terminated, _ = step(endless)
                timed_out = False
                if self._has_horizon or self._has_own_limit:
                    timed_out = jnp.logical_and(step(params)[3], jnp.logical_not(terminated))
        terminated, timed_out = (jnp.reshape(x, ()).astype(bool) for x in (terminated, timed_out))
        if self._has_horizon:
            terminated, timed_out = terminated | timed_out, False
        return (
            self._physics(state, observation, timed_out, info),
            jnp.reshape(reward, ()),
            terminated,
        )

    def is_truncated(self, physics: GymnaxPhysics) -> ArrayLike:
        return False if physics.timed_out is None else physics.timed_out

    def measures(self, physics: GymnaxPhysics) -> dict[str, ArrayLike]:
        return dict(physics.measures or {})

    def observe(self, physics: GymnaxPhysics) -> PyTree:
        if physics.observation is not None:
            return physics.observation
        with default_promotion():
            return conform(
                self.observation_space, self.source.env.get_obs(physics.state, self.params)
            )

    def _physics(self, state: PyTree, observation: Any, timed_out: Any, info: Any) -> GymnaxPhysics:
        is_game = type(self.source.env).__module__.startswith(_GAMES)
        observation = None if is_game else conform(self.observation_space, observation)
        measures = {name: jnp.float32(info[name]) for name in self._measure_names}
        return GymnaxPhysics(
            state, observation, timed_out if self._has_own_limit else None, measures
        )

    @property
    def _measure_names(self) -> tuple[str, ...]:
        return _measure_names(self.source, *_outline(self.params, self._batch_rank))

    @property
    def _is_built_in(self) -> bool:
        return type(self.source.env).__module__.startswith("gymnax.")

    @property
    def _has_horizon(self) -> bool:
        if self.finite_horizon is not None:
            return self.finite_horizon
        ours = (k for k in type(self.source.env).__mro__ if k.__module__.startswith("gymnax."))
        return any(kind.__name__ in _FINITE_HORIZON for kind in ours)

    @property
    def _has_own_limit(self) -> bool:
        """Whether the user's code decides when time is up. Before gymnax 1.0 it always does."""
        if rule := getattr(type(self.source.env), "is_truncated", None):
            return not rule.__module__.startswith("gymnax.")
        return not self._is_built_in

    @property
    def _batch_rank(self) -> int:
        """The leading axes of an environment that was built under `jax.vmap`."""
        return jnp.ndim(self.params.max_steps_in_episode)


def _outline(params: PyTree, batch_rank: int) -> tuple[Any, tuple[Any, ...]]:
    """The structure, shapes and dtypes of one instance's `params`, as keys for a cache."""
    leaves, structure = jax.tree.flatten(params)
    types = [jax.typeof(leaf) for leaf in leaves]
    return structure, tuple(
        jax.ShapeDtypeStruct(t.shape[batch_rank:], t.dtype, weak_type=t.weak_type) for t in types
    )


@functools.lru_cache(maxsize=64)
def _observation_space(source: Source, structure: Any, leaves: tuple[Any, ...]) -> Space:
    def observe(params: PyTree) -> Array:
        return source.env.reset_env(jax.random.key(0), params)[0]

    with default_promotion():
        return space_like(source, jax.eval_shape(observe, structure.unflatten(leaves)))


@functools.lru_cache(maxsize=64)
def _measure_names(source: Source, structure: Any, leaves: tuple[Any, ...]) -> tuple[str, ...]:
    def info(params: PyTree) -> Any:
        key, space = jax.random.key(0), _import_space(source, source.env.action_space(params))
        state = source.env.reset_env(key, params)[1]
        return scalars(source.env.step_env(key, state, space.sample(key), params)[4])

    with default_promotion():
        names = jax.eval_shape(info, structure.unflatten(leaves))
    return tuple(name for name in names if name != "discount")  # That only repeats `done`.


def _import_space(source: Source, space: Any) -> Space:
    if hasattr(space, "n"):
        return Discrete(space.n)
    if hasattr(space, "low"):
        return Box(space.low, space.high, space.shape)
    if isinstance(parts := getattr(space, "spaces", None), Mapping):
        return Dict({key: _import_space(source, part) for key, part in parts.items()})
    if parts is not None:
        return Tuple(tuple(_import_space(source, part) for part in parts))
    raise ValueError(f"{source.name}: expected one of gymnax's spaces, got {type(space).__name__}")
