"""The files of one run."""

import csv
import dataclasses
import importlib.util
import json
import math
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pulsatrix_jax.envs.base import Environment

METRICS, CURVE, SUMMARY = FILES = ("metrics.csv", "curve.png", "summary.json")


class RunFolder:
    """Writes a run's files. Each is created exclusively, so no earlier run is ever overwritten."""

    def __init__(self, path: Path) -> None:
        if any((path / name).exists() for name in FILES):
            raise FileExistsError(f"{str(path)!r} already holds a run; choose another folder")
        if path.exists() and not path.is_dir():
            raise NotADirectoryError(f"{str(path)!r} is a file; choose a folder")
        path.mkdir(parents=True, exist_ok=True)
        self.path = path
        self._started = False

    def append_metrics(self, seeds: list[int], step: int, metrics: dict[str, np.ndarray]) -> None:
        """Add one row per seed."""
        with open(self.path / METRICS, "a" if self._started else "x", newline="") as file:
            writer = csv.writer(file)
            if not self._started:
                writer.writerow(["seed", "step", *metrics])
            writer.writerows(zip(seeds, [step] * len(seeds), *metrics.values(), strict=True))
        self._started = True

    def write_summary(self, summary: dict[str, Any]) -> None:
        with open(self.path / SUMMARY, "x") as file:
            print(json.dumps(summary, indent=2), file=file)

    def write_curve(self, steps: np.ndarray, returns: np.ndarray, title: str) -> None:
        """Draw the learning curve, if the `plot` extra is installed."""
        if importlib.util.find_spec("matplotlib") is None:
            print(f"Skipped {CURVE}, which needs: pip install matplotlib", file=sys.stderr)
            return
        from pulsatrix_jax.experiment.plots import learning_curve

        with open(self.path / CURVE, "xb") as file:
            learning_curve(steps, returns, title).savefig(file, format="png", dpi=130)


def describe_settings(node: Any) -> dict[str, Any]:
    """The fields of an agent and its environment, as strict JSON."""

    def plain(value: Any) -> Any:
        if isinstance(value, Environment):
            return describe_settings(value)
        if isinstance(value, jax.Array | np.ndarray | np.generic):
            value = value.tolist()
        if isinstance(value, tuple | list):
            return [plain(item) for item in value]
        if value is None or isinstance(value, int | str):
            return value
        return value if isinstance(value, float) and math.isfinite(value) else repr(value)

    return {field.name: plain(getattr(node, field.name)) for field in dataclasses.fields(node)}
