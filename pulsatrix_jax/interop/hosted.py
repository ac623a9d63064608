"""Gymnasium's own environments, which `fit` and `evaluate` step on the host."""

import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Self

from flax import struct

from pulsatrix_jax.core import extras
from pulsatrix_jax.core.names import find_name
from pulsatrix_jax.core.spaces import Space
from pulsatrix_jax.envs.host import HostEnvironment, Instances
from pulsatrix_jax.interop.foreign import Source


class Gymnasium(HostEnvironment):
    """Any Gymnasium environment, for `fit` and `evaluate`. Build it with `make` or `wrap`.

    Categories count from 0, whatever their `start`, and a `MultiBinary` is a `MultiDiscrete`. The
    measures are the single numbers in `info`.
    """

    source: Source = struct.field(pytree_node=False)

    @classmethod
    def names(cls) -> list[str]:
        """List the registered ids.

        Returns:
            The names that `make` accepts.
        """
        return list(extras.require("gymnasium", "gymnasium").registry)

    @classmethod
    def needs_download(cls, name: str) -> bool:
        """Say whether `make` would fetch files from the network.

        Args:
            name: One of `names()`.

        Returns:
            False.
        """
        return False

    @classmethod
    def make(cls, name: str, *, max_steps: int | None = None, **options: Any) -> Self:
        """Describe an environment by its id.

        Args:
            name: One of `names()`, in any case, or `module:id` to import what registers it.
            max_steps: Replaces its time limit.
            **options: Go to `gymnasium.make`.

        Returns:
            The description.
        """
        launching = _launching()
        module, _, task = name.rpartition(":")
        if module:
            launching.import_tasks(module)
        try:
            task = find_name("Gymnasium environment", task, cls.names())
        except ValueError as error:
            cause = str(error).partition("; choose from")[0]
            raise ValueError(
                f"{cause} (for another package's, name its module, as in ale_py:ALE/Pong-v5)"
            ) from None
        recipe = launching.Recipe(functools.partial(launching.make, task, options))
        return cls(Source.of(recipe, task, options), max_steps=max_steps)

    @classmethod
    def wrap(cls, build: Callable[[], Any], *, max_steps: int | None = None) -> Self:
        """Describe an environment by a function that builds one, with any of Gymnasium's wrappers.

        Args:
            build: Takes no arguments, and returns a new `gymnasium.Env` each time.
            max_steps: A time limit, besides any that it has.

        Returns:
            The description.
        """
        if not callable(build):
            raise ValueError(
                "build: expected a function that makes a new environment, such as "
                f"lambda: gymnasium.make(...), got a {type(build).__name__}"
            )
        launching = _launching()
        recipe = launching.Recipe(functools.partial(launching.limited, build))
        return cls(
            Source.of(recipe, f"wrapped {recipe.name}", {"build": build}), max_steps=max_steps
        )

    @property
    def observation_space(self) -> Space:
        return self.source.env.observation_space

    @property
    def action_space(self) -> Space:
        return self.source.env.action_space

    @property
    def time_limit(self) -> int | None:
        return self.source.env.time_limit if self.max_steps is None else self.max_steps

    def launch(self, seeds: Sequence[int]) -> Instances:
        return self.source.env.launch(seeds, self.max_steps and int(self.max_steps))


def _launching() -> ModuleType:
    """The part that needs Gymnasium at import."""
    return importlib.import_module("pulsatrix_jax.interop.gymnasium.launching")
