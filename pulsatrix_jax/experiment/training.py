"""The host's loop: advance the seeds, report, save, and stop when asked."""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from tqdm import tqdm

from pulsatrix_jax.agents.base import State
from pulsatrix_jax.core.processes import is_first_process, largest_of_all
from pulsatrix_jax.experiment.interrupts import Interrupts, stop_for
from pulsatrix_jax.experiment.programs import Programs
from pulsatrix_jax.experiment.run import Diverged
from pulsatrix_jax.storage.folder import RunFolder
from pulsatrix_jax.storage.history import History

# The host looks in this often: for the bar, a row of metrics, the check for NaN and signals.
REPORTS = 200
MAX_STEPS_BETWEEN_REPORTS = 1_000_000
# By default, checkpoints are at least this far apart, and take at most this share of the time.
CHECKPOINT_SECONDS, CHECKPOINT_SHARE = 60.0, 0.02


def train_seeds(
    programs: Programs,
    advance: Callable[..., Any],
    state: State,
    history: History,
    *,
    num_updates: int,
    folder: RunFolder | None,
    interrupts: Interrupts,
    checkpoint_every: int | None,
    show_bar: bool,
) -> Any:
    """Take `state` and `history` on to `num_updates`, and return the last state."""
    size = programs.agent.steps_per_update
    report_every = max(1, min(num_updates // REPORTS, MAX_STEPS_BETWEEN_REPORTS // size))
    save_every = max(1, checkpoint_every // size) if checkpoint_every else num_updates
    save_time = time.perf_counter() + CHECKPOINT_SECONDS
    bar = tqdm(
        initial=history.num_updates * size,
        total=num_updates * size,
        unit="step",
        unit_scale=True,
        disable=not show_bar,
    )
    with interrupts.deferred(), bar:
        while (first := history.num_updates) < num_updates:
            start = time.perf_counter()
            stop = min(num_updates, *(first - first % n + n for n in (report_every, save_every)))
            state, metrics, finite = advance(state, first, stop, num_updates)
            history.num_updates, diverged = stop, _diverged(finite, metrics)
            if stop % report_every == 0 or stop == num_updates or diverged:
                history.steps.append(stop * size)
                history.reports.append({name: np.array(x) for name, x in metrics.items()})
                if folder:
                    folder.append_metrics(history)
            if diverged:
                seeds = np.array(programs.seeds)[np.any([*diverged.values()], 0)].tolist()
                raise Diverged(
                    f"training went NaN or infinite by step {stop * size:,}, in seeds {seeds}: "
                    f"{', '.join(diverged)}; check the learning rate and the rewards"
                )
            returns = metrics["episode_return"][np.isfinite(metrics["episode_return"])]
            if len(returns):
                bar.set_postfix_str(f"return {returns.mean():.4g}", refresh=False)
            bar.update((stop - first) * size)

            late_here = checkpoint_every is None and time.perf_counter() > save_time
            signal, is_late = largest_of_all(interrupts.poll(), late_here)
            history.train_seconds += (now := time.perf_counter()) - start
            if folder and (signal or is_late or stop % save_every == 0 or stop == num_updates):
                folder.save(programs.unpad(state), history)
                seconds = time.perf_counter() - now
                history.checkpoint_seconds += seconds
                save_time = now + max(CHECKPOINT_SECONDS, seconds / CHECKPOINT_SHARE)
            if signal:
                bar.close()
                if folder and is_first_process():
                    where = f"step {stop * size:,} in {folder.path}"
                    print(f"Saved {where}. Train with that `out` to resume.", file=sys.stderr)
                stop_for(signal)
    return state


def _diverged(finite: dict[str, np.ndarray], metrics: dict[str, Any]) -> dict[str, np.ndarray]:
    """What went NaN or infinite, and in which seeds. It is empty for a healthy run.

    A metric may be NaN for want of data, such as a finished episode, so that alone is no sign.
    An infinite loss is one: its gradients can be clipped to nothing, and leave no other trace.
    """
    losses = {name: x for name, x in metrics.items() if name.endswith("loss")}
    if all(ok.all() for ok in finite.values()) and not any(
        map(np.any, map(np.isinf, losses.values()))
    ):
        return {}
    checked = finite | {name: np.isfinite(x) for name, x in losses.items()}
    return {name: ~ok for name, ok in checked.items() if not ok.all()}
