"""The files of one run. Every process calls these methods, and process 0 alone writes."""

import contextlib
import csv
import io
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from pulsatrix_jax.agents.base import Agent
from pulsatrix_jax.core import checks
from pulsatrix_jax.core.processes import on_first_process
from pulsatrix_jax.storage import checkpoint, files
from pulsatrix_jax.storage.history import History, filled
from pulsatrix_jax.storage.migrations import runs as migrations
from pulsatrix_jax.storage.settings import describe_differences, describe_settings

METRICS, CURVE, SUMMARY, CHECKPOINT = RESULTS = (
    "metrics.csv",
    "curve.png",
    "summary.json",
    "checkpoint",
)
PLAN, HISTORY = "run.json", "history.npz"
FORMAT, VERSION = "pulsatrix-jax run", 2
MAX_SEEDS = 2**16


class RunFolder:
    """A folder for one run, which only that run may continue."""

    def __init__(self, path: Path, agent: Agent, seeds: list[int]) -> None:
        self.path, self.agent, self.seeds = path, agent, seeds
        self._columns: list[str] = []
        # Now, as on resuming: tracing the agent's functions may change what they close over.
        self._plan: dict[str, Any] = {
            "format": FORMAT,
            "version": VERSION,
            "seeds": seeds,
            "settings": describe_settings(agent),
        }

    @contextlib.contextmanager
    def claim(self, total_steps: int) -> Iterator[None]:
        """Keep other programs out, after checking that any run here is this one."""
        with contextlib.ExitStack() as stack:

            def enter() -> bool:
                stack.enter_context(files.claim_folder(self.path))
                if (self.path / PLAN).exists():
                    return True
                if any((self.path / name).exists() for name in RESULTS):
                    raise FileExistsError(
                        f"{str(self.path)!r} already holds a run, with no {PLAN} to resume it "
                        "from; choose another folder"
                    )
                return False

            if on_first_process(enter):
                self.adopt_plan()
                self._check_schedules(self._plan["total_steps"], total_steps)
            yield

    def adopt_plan(self) -> None:
        """Take over the stored plan, if its agent and seeds are ours.

        A run keeps the version that it began with, and `agent` is migrated to go on with it.
        """
        plan = on_first_process(lambda: read_plan(self.path))
        saved = plan["settings"]
        if plan["version"] == 1:
            self.agent = migrations.upgrade_agent(self.agent, saved)
            saved = migrations.upgrade_settings(saved, self.agent)
        differences = describe_differences(
            saved | {"seeds": plan["seeds"]},
            describe_settings(self.agent, saved) | {"seeds": self.seeds},
        )
        if differences:
            raise ValueError(f"{str(self.path)!r} holds a run with other settings:{differences}")
        self._plan = plan

    def has_checkpoint(self) -> bool:
        """Whether a save has finished."""

        def look() -> bool:
            found = checkpoint.has_checkpoint(self.path / CHECKPOINT)
            if not found and (self.path / SUMMARY).exists():
                raise FileExistsError(
                    f"{str(self.path)!r} holds a finished run whose checkpoint is gone; "
                    "choose another folder"
                )
            return found

        return on_first_process(look)

    def check_unfinished(self, history: History, total_steps: int) -> None:
        """Raise `ValueError` if the run is already past `total_steps`."""
        done = history.num_updates * self.agent.steps_per_update
        if done > total_steps or (done == total_steps and history.steps[-1:] != [done]):
            raise ValueError(
                f"{str(self.path)!r} holds a run that has gone further:\n"
                f"  total_steps: saved {done:,}, now {total_steps:,}"
            )

    def load(self, like: Any) -> tuple[Any, History]:
        """Return the latest checkpoint."""
        state, attachments = checkpoint.read_checkpoint(self.path / CHECKPOINT, like)
        if HISTORY not in attachments:
            raise ValueError(f"the checkpoint in {str(self.path)!r} was not saved by this run")
        if self._plan["version"] == 1:
            state = migrations.upgrade_state(self.agent, state)
        return state, History.from_bytes(attachments[HISTORY])

    def save(self, state: Any, history: History) -> None:
        """Replace the checkpoint."""
        checkpoint.write_checkpoint(self.path / CHECKPOINT, state, {HISTORY: history.to_bytes()})

    def begin(self, total_steps: int, history: History) -> None:
        """Record the plan, and take the other files back to where the checkpoint is."""

        def remove_results() -> None:
            for name in (SUMMARY, CURVE):
                (self.path / name).unlink(missing_ok=True)

        if history.num_updates * self.agent.steps_per_update < total_steps:
            on_first_process(remove_results)
        self._write_json(PLAN, self._plan | {"total_steps": total_steps})
        self._write(METRICS, self._rows(history, 0).encode())

    def append_metrics(self, history: History) -> None:
        """Add the latest report: one row per seed."""

        def append() -> None:
            with open(self.path / METRICS, "ab") as file:
                file.write(self._rows(history, len(history.steps) - 1).encode())

        if len(history.reports) > 1 and set(history.reports[-1]) != set(history.reports[-2]):
            self._write(METRICS, self._rows(history, 0).encode())  # The columns have changed.
        else:
            on_first_process(append)

    def finish(self, summary: dict[str, Any], curve: Callable[[], bytes]) -> None:
        """Write the summary, and the PNG that `curve` makes, if the `plot` extra is installed."""

        def write_curve() -> None:
            try:
                files.write_atomically(self.path / CURVE, curve())
            except ModuleNotFoundError as error:
                print(f"Skipped {CURVE}: {error}", file=sys.stderr)

        self._write_json(SUMMARY, summary)
        on_first_process(write_curve)

    def _check_schedules(self, planned: int, total_steps: int) -> None:
        if total_steps != planned and (schedules := self.agent.schedules()):
            raise ValueError(
                f"{str(self.path)!r} holds a run whose length is fixed, since the schedule of "
                f"{' and '.join(schedules)} follows it:\n"
                f"  total_steps: saved {planned:,}, now {total_steps:,}\n"
                "To train without a planned end, start a new run with no schedule, as by anneal=0."
            )

    def _rows(self, history: History, first: int) -> str:
        writer = csv.writer(text := io.StringIO())
        names = history.names if first == 0 else self._columns
        self._columns = names
        if first == 0 and history.reports:
            writer.writerow(["seed", "step", *names])
        for step, report in zip(history.steps[first:], history.reports[first:], strict=True):
            steps = np.full(len(self.seeds), step)
            writer.writerows(
                zip(self.seeds, steps, *(filled(report, x) for x in names), strict=True)
            )
        return text.getvalue()

    def _write_json(self, name: str, contents: dict[str, Any]) -> None:
        self._write(name, json.dumps(contents, indent=2).encode() + b"\n")

    def _write(self, name: str, contents: bytes) -> None:
        on_first_process(lambda: files.write_atomically(self.path / name, contents))


def read_plan(path: Path) -> dict[str, Any]:
    """The `seeds`, `total_steps` and `settings` of the run in a folder."""
    if not (path / PLAN).is_file():
        raise FileNotFoundError(f"no run at {str(path)!r}: it has no {PLAN}")
    shape = {"seeds": list, "total_steps": int, "settings": dict}
    plan = files.read_versioned(path / PLAN, FORMAT, VERSION, shape)
    try:
        return plan | {"seeds": list_seeds(plan["seeds"])}
    except ValueError as error:
        raise ValueError(f"{str(path / PLAN)!r} is damaged: {error}") from None


def list_seeds(seeds: Any) -> list[int]:
    """Return a run's seeds, given as a sequence or as their count."""
    if not np.iterable(seeds) or isinstance(seeds, str):
        return list(range(checks.check_size("seeds", seeds, high=MAX_SEEDS)))
    seeds = cast(Sequence[Any], seeds)
    checks.check_size("the number of seeds", len(seeds), high=MAX_SEEDS)
    return [checks.check_size("seed", seed, low=0, high=2**32 - 1) for seed in seeds]
