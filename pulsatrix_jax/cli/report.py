"""What `train` and `evaluate` both do with a finished run."""

import dataclasses
import statistics
from pathlib import Path

from pulsatrix_jax.core.processes import first_seed_here, is_first_process
from pulsatrix_jax.experiment.run import Run
from pulsatrix_jax.pictures.video import write_video


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The flags of the evaluation."""

    eval_episodes: int = 100
    """Episodes per seed in the evaluation."""
    video: bool = False
    """Draw an episode of the first seed, as episode.gif in the run's folder."""


def report(run: Run, out: Path, video: bool) -> None:
    """Print the scores, and draw the video if it is wanted."""
    if video:
        state = first_seed_here(run.state)
    if not is_first_process():
        return
    returns = run.summary["eval_returns"]
    print(f"Evaluation return by seed: {', '.join(f'{value:.4g}' for value in returns)}")
    print(f"Median {statistics.median(returns):.4g} after {run.summary['total_steps']:,} steps")
    if "total_variation" in run.summary:
        distances = ", ".join(f"{value:.3g}" for value in run.summary["total_variation"])
        print(f"Total variation from the target by seed: {distances}")
    for name, values in run.summary.items():
        if name.startswith("env/"):
            print(
                f"{name} by seed: {', '.join('none' if x is None else f'{x:.4g}' for x in values)}"
            )
    if video:
        write_video(run.agent, state, out)
    print(f"Files: {out}")
