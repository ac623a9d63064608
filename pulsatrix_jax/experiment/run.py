"""What a run gives."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from pulsatrix_jax.agents.base import Agent, State
from pulsatrix_jax.pictures.run_html import run_html


class Diverged(FloatingPointError):
    """Training produced NaN or infinity."""


@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    """A trained and evaluated agent. The leaves of `state` and each metric have a row per seed."""

    agent: Agent
    """What was trained."""
    state: State
    """Its final state, with leaves `[seeds, ...]`."""
    steps: np.ndarray
    """The steps of one seed at each report."""
    metrics: dict[str, np.ndarray]
    """`[seeds, reports]` arrays, taken from the last update before each report."""
    summary: dict[str, Any]
    """What `summary.json` holds."""
    out: Path | None
    """The folder of its files, if it has one."""

    @property
    def eval_returns(self) -> np.ndarray:
        """Each seed's mean return in the final evaluation."""
        return np.array(self.summary["eval_returns"])

    def __repr__(self) -> str:
        summary = self.summary
        return (
            f"Run({summary['agent']} on {summary['env']}; {summary['total_steps']:,} steps; "
            f"seeds: {len(self.eval_returns)}; median return {np.median(self.eval_returns):.4g})"
        )

    def _repr_html_(self) -> str:
        return run_html(self)
