"""Train several seeds at once, with a progress bar and files."""

import dataclasses
import functools
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from tqdm.auto import tqdm

from pulsatrix_jax.agents.base import (
    Agent,
    Metrics,
    check_agent,
    count_updates,
    evaluate,
    run_update,
)
from pulsatrix_jax.core import checks
from pulsatrix_jax.core.keys import key_from_seed
from pulsatrix_jax.experiment.folder import RunFolder, describe_settings

MAX_SEEDS = 2**16
# The host looks in this often: for the bar, a row of metrics and the check for NaN.
REPORTS = 200
MAX_STEPS_BETWEEN_REPORTS = 1_000_000


class Diverged(FloatingPointError):
    """Training produced NaN or infinity."""


@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    """A finished run. The leaves of `state` and each metric have one row per seed."""

    agent: Agent
    state: Any
    steps: np.ndarray
    """The steps of one seed at each report."""
    metrics: dict[str, np.ndarray]
    """`[seeds, reports]` arrays, taken from the last update before each report."""
    summary: dict[str, Any]
    out: Path | None

    @property
    def eval_returns(self) -> np.ndarray:
        """Each seed's mean return in the final evaluation."""
        return np.array(self.summary["eval_returns"])

    def __repr__(self) -> str:
        return (
            f"Run({self.summary['agent']} on {self.summary['env']}; {self.steps[-1]:,} steps; "
            f"seeds: {len(self.eval_returns)}; median return {np.median(self.eval_returns):.4g})"
        )


def fit(
    agent: Agent,
    total_steps: int,
    seeds: int | Sequence[int] = 1,
    out: str | os.PathLike[str] | None = None,
    *,
    eval_episodes: int = 100,
    progress: bool = True,
) -> Run:
    """Train and evaluate `agent` for a list of seeds, or for seeds 0 to `seeds - 1`.

    Seed `s` trains as `train(key_from_seed(s), agent, total_steps)` does. `out` gets `metrics.csv`,
    `curve.png` and `summary.json`, and must not hold an earlier run. Raises `Diverged` on NaN.
    """
    check_agent(agent)
    seeds = _list_seeds(seeds)
    num_updates = count_updates(agent, total_steps)
    eval_episodes = checks.check_size("eval_episodes", eval_episodes)
    folder = None if out is None else RunFolder(Path(out).expanduser())
    title = f"{type(agent).__name__} on {type(agent.env).__name__}"
    device = jax.devices()[0].device_kind
    if progress:
        print(f"{title}; seeds: {len(seeds)}; device: {device}. Compiling...", file=sys.stderr)

    start = time.perf_counter()
    state = _init(agent, np.array(seeds, np.uint32))
    advance = _advance.lower(agent, state, 0, 1, num_updates).compile()
    compile_seconds = time.perf_counter() - start

    stride = max(
        1, min(num_updates // REPORTS, MAX_STEPS_BETWEEN_REPORTS // agent.steps_per_update)
    )
    total_steps = num_updates * agent.steps_per_update
    steps, reports = [], []
    start = time.perf_counter()
    with tqdm(total=total_steps, unit="step", unit_scale=True, disable=not progress) as bar:
        for first in range(0, num_updates, stride):
            stop = min(first + stride, num_updates)
            state, *report = advance(agent, state, first, stop, num_updates)
            latest, finite = jax.device_get(report)
            steps.append(stop * agent.steps_per_update)
            reports.append(latest)
            if folder:
                folder.append_metrics(seeds, steps[-1], latest)
            if not finite.all():
                raise Diverged(
                    f"training went NaN or infinite by step {steps[-1]:,}, in seeds "
                    f"{np.array(seeds)[~finite].tolist()}; check the learning rate and the rewards"
                )
            returns = latest["episode_return"][~np.isnan(latest["episode_return"])]
            if len(returns):
                bar.set_postfix_str(f"return {returns.mean():.4g}", refresh=False)
            bar.update((stop - first) * agent.steps_per_update)
    train_seconds = time.perf_counter() - start

    eval_returns, scores = jax.device_get(_evaluate(agent, state, eval_episodes))
    if not np.isfinite(eval_returns).all():
        raise Diverged(f"evaluation gave NaN or infinite returns: {eval_returns.tolist()}")
    metrics = {name: np.stack([report[name] for report in reports], 1) for name in reports[0]}
    summary = {
        "agent": type(agent).__name__,
        "env": type(agent.env).__name__,
        "seeds": seeds,
        "eval_returns": eval_returns.tolist(),
        **{name: values.tolist() for name, values in scores.items()},
        "eval_episodes": eval_episodes,
        "total_steps": total_steps,
        "steps_per_second": total_steps / train_seconds,
        "train_seconds": train_seconds,
        "compile_seconds": compile_seconds,
        "device": device,
        "jax": jax.__version__,
        "settings": describe_settings(agent),
    }
    run = Run(agent, state, np.array(steps), metrics, summary, folder.path if folder else None)
    if folder:
        folder.write_summary(summary)
        folder.write_curve(run.steps, metrics["episode_return"], title)
    return run


def _list_seeds(seeds: Any) -> list[int]:
    if np.ndim(seeds) == 0:
        return list(range(checks.check_size("seeds", seeds, high=MAX_SEEDS)))
    checks.check_size("the number of seeds", len(seeds), high=MAX_SEEDS)
    return [checks.check_size("seed", seed, low=0, high=2**32 - 1) for seed in seeds]


@jax.jit
def _init(agent: Agent, seeds: Array) -> Any:
    return jax.vmap(lambda seed: agent.init(key_from_seed(seed)))(seeds)


@functools.partial(jax.jit, donate_argnums=1)
def _advance(
    agent: Agent, state: Any, first: Array, stop: Array, num_updates: Array
) -> tuple[Any, Metrics, Array]:
    """Make updates `first` to `stop - 1`. The bounds are traced, so one program serves all."""

    @jax.jit
    def update(index: Array, state: Any) -> tuple[Any, Metrics]:
        return jax.vmap(lambda state: run_update(agent, state, index, num_updates))(state)

    blank = jax.tree.map(jnp.zeros_like, update.eval_shape(first, state)[1])
    state, metrics = lax.fori_loop(first, stop, lambda i, c: update(i, c[0]), (state, blank))
    # The return is NaN until an episode ends; a NaN reward shows in the losses and parameters.
    watched = (state.params, {**metrics, "episode_return": None})
    finite = [jnp.isfinite(x).reshape(len(x), -1).all(1) for x in jax.tree.leaves(watched)]
    return state, metrics, jnp.stack(finite).all(0)


@functools.partial(jax.jit, static_argnums=2)
def _evaluate(agent: Agent, state: Any, num_episodes: int) -> tuple[Array, Metrics]:
    def one_seed(state: Any) -> tuple[Array, Metrics]:
        return evaluate(state.key, agent, state, num_episodes).mean(), agent.scores(state)

    return jax.vmap(one_seed)(state)
