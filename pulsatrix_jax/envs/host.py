"""Environments that JAX cannot trace, which Python steps between compiled calls."""

import abc
from collections.abc import Sequence
from typing import NoReturn, Protocol

import numpy as np
from jax import Array

from pulsatrix_jax.core.transition import Transition
from pulsatrix_jax.core.types import PyTree
from pulsatrix_jax.envs.base import Environment


class Instances(Protocol):
    """Running copies of a host environment. The attributes are NumPy's of a `VectorState`."""

    last_return: np.ndarray
    last_length: np.ndarray
    last_measures: dict[str, np.ndarray]

    @property
    def observation(self) -> PyTree: ...

    @property
    def starts(self) -> np.ndarray: ...

    def step(self, actions: PyTree) -> Transition:
        """Take one action in each, and restart the episodes that end. Actions stay unclipped."""

    def close(self) -> None:
        """Release them."""


class HostEnvironment(Environment):
    """A description of an environment that lives in Python. `fit` and `evaluate` step it.

    A subclass gives the two spaces and `launch`.
    """

    @abc.abstractmethod
    def launch(self, seeds: Sequence[int]) -> Instances:
        """Start copies, each in a fresh episode that is truncated at `time_limit`.

        Args:
            seeds: One for each copy.

        Returns:
            The copies. The caller closes them.
        """

    def initial_physics(self, key: Array) -> NoReturn:
        self.refuse_tracing()

    def dynamics(self, key: Array, physics: PyTree, action: PyTree) -> NoReturn:
        self.refuse_tracing()

    def observe(self, physics: PyTree) -> NoReturn:
        self.refuse_tracing()

    def refuse_tracing(self) -> NoReturn:
        """Raise the `ValueError` that says what can step this environment."""
        raise ValueError(
            f"env: {type(self).__name__} is stepped on the host, so it cannot be traced, or take "
            "our wrappers. Use pj.fit and pj.evaluate, with an agent that has `learn` and starts "
            "its environments by `initial_env_state`"
        )
