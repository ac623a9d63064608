"""gymnax's environments as ours, for its versions 0.0.9 and 1.x."""

import functools
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from pulsatrix_jax.core import checks, extras
from pulsatrix_jax.core.keys import fast_key
from pulsatrix_jax.core.spaces import Box, Discrete, Space
from pulsatrix_jax.core.types import PyTree
from pulsatrix_jax.envs.base import Environment
from pulsatrix_jax.interop.foreign import Source, default_promotion, find_name, space_like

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
    observation: Array | None
    timed_out: Array | None = None
    """gymnax's own verdict, for a task that may not go by `max_steps_in_episode`."""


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
        """The names that `make` accepts."""
        return list(extras.require("gymnax", "gymnax").registered_envs)

    @classmethod
    def needs_download(cls, name: str) -> bool:
        """Whether `make(name)` would fetch files from the network."""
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
        """Build an environment by its name, in any case. `options` go to `gymnax.make`."""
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
        """Adapt an environment object, with its default `params` unless others are given."""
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
    def time_limit(self) -> Any:
        if self.max_steps is not None or self._has_horizon or self._has_own_limit:
            return self.max_steps
        return self.params.max_steps_in_episode

    @property
    def observation_space(self) -> Box:
        # Unbounded, since several of gymnax's tasks declare bounds that their observations break.
        return _observation_space(self.source, *_outline(self.params, self._batch_rank))

    @property
    def action_space(self) -> Space:
        def read(params: PyTree) -> Space:
            space = self.source.env.action_space(params)
            if hasattr(space, "n"):
                return Discrete(space.n)
            if hasattr(space, "low"):
                return Box(space.low, space.high, space.shape)
            raise ValueError(
                f"{self.source.name}: expected Discrete or Box actions, got {type(space).__name__}"
            )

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
        return self._physics(state, observation, False)

    def dynamics(
        self, key: Array, physics: GymnaxPhysics, action: Array
    ) -> tuple[GymnaxPhysics, Any, Any]:
        env, params = self.source.env, self.params
        action = action.astype(int if self.is_discrete else float)
        step = functools.partial(env.step_env, key, physics.state, action)
        with default_promotion():
            if hasattr(env, "is_truncated"):
                observation, state, reward, terminated, _ = step(params)
                timed_out = env.is_truncated(state, params)
            else:
                # Before 1.0, `done` includes the time limit. Only a step without one tells whether
                # the task also ended there. Observations and rewards may read the limit, so they
                # come from a step that has it; the compiler merges what the two have in common.
                limit = jnp.maximum(params.max_steps_in_episode, physics.state.time + 1)
                observation, _, reward, _, _ = step(params.replace(max_steps_in_episode=limit))
                endless = params.replace(max_steps_in_episode=checks.MAX_SIZE)
                _, state, _, terminated, _ = step(endless)
                timed_out = False
                if self._has_horizon or self._has_own_limit:
                    timed_out = jnp.logical_and(step(params)[3], jnp.logical_not(terminated))
        terminated, timed_out = (jnp.reshape(x, ()).astype(bool) for x in (terminated, timed_out))
        if self._has_horizon:
            terminated, timed_out = terminated | timed_out, False
        return self._physics(state, observation, timed_out), jnp.reshape(reward, ()), terminated

    def is_truncated(self, physics: GymnaxPhysics) -> Any:
        return physics.timed_out if self._has_own_limit else False

    def observe(self, physics: GymnaxPhysics) -> Array:
        if physics.observation is not None:
            return physics.observation
        with default_promotion():
            return self._conform(self.source.env.get_obs(physics.state, self.params))

    def _physics(self, state: PyTree, observation: Any, timed_out: Any) -> GymnaxPhysics:
        is_game = type(self.source.env).__module__.startswith(_GAMES)
        observation = None if is_game else self._conform(observation)
        return GymnaxPhysics(state, observation, timed_out if self._has_own_limit else None)

    def _conform(self, observation: Any) -> Array:
        space = self.observation_space
        return jnp.asarray(observation, space.dtype).reshape(space.shape)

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
def _observation_space(source: Source, structure: Any, leaves: tuple[Any, ...]) -> Box:
    def observe(params: PyTree) -> Array:
        return source.env.reset_env(jax.random.key(0), params)[0]

    with default_promotion():
        return space_like(source, jax.eval_shape(observe, structure.unflatten(leaves)))
