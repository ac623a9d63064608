"""A run's record of itself, which its checkpoint holds."""

import dataclasses
import io
from typing import Any, Self

import numpy as np


@dataclasses.dataclass
class History:
    """How far a run has come, and what it reported on the way. A checkpoint holds it."""

    num_updates: int = 0
    train_seconds: float = 0.0
    checkpoint_seconds: float = 0.0
    steps: list[int] = dataclasses.field(default_factory=list)
    reports: list[dict[str, np.ndarray]] = dataclasses.field(default_factory=list)

    @property
    def names(self) -> list[str]:
        """The metrics that any report has."""
        return list(dict.fromkeys(name for report in self.reports for name in report))

    @property
    def metrics(self) -> dict[str, np.ndarray]:
        """Each metric as `[seeds, reports]`. It is NaN in reports from before it was introduced."""
        return {
            name: np.stack([filled(report, name) for report in self.reports], 1)
            for name in self.names
        }

    def to_bytes(self) -> bytes:
        """The history as a NumPy archive."""
        arrays: dict[str, Any] = {name: getattr(self, name) for name in (*_TOTALS, "steps")}
        arrays |= {_METRIC + name: values for name, values in self.metrics.items()}
        np.savez(file := io.BytesIO(), **arrays)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, archive: bytes) -> Self:
        """Undo `to_bytes`."""
        arrays = dict(np.load(io.BytesIO(archive)))
        fields = {name: arrays.pop(name).tolist() for name in (*_TOTALS, "steps")}
        reports = [
            {name.removeprefix(_METRIC): values[:, index] for name, values in arrays.items()}
            for index in range(len(fields["steps"]))
        ]
        return cls(**fields, reports=reports)


_TOTALS, _METRIC = ("num_updates", "train_seconds", "checkpoint_seconds"), "metrics."


def filled(report: dict[str, np.ndarray], name: str) -> np.ndarray:
    """A report's values of a metric, or NaN for each seed."""
    return (
        report[name]
        if name in report
        else np.full(len(report["episode_return"]), np.nan, np.float32)
    )
