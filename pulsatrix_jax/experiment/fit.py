"""Train several seeds at once, with a progress bar, files and checkpoints."""

import contextlib
import functools
import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from pulsatrix_jax.agents.base import Agent, State, check_agent
from pulsatrix_jax.agents.training import count_updates
from pulsatrix_jax.core import checks
from pulsatrix_jax.core.processes import is_first_process
from pulsatrix_jax.envs.host import HostEnvironment
from pulsatrix_jax.experiment.host import HostPrograms
from pulsatrix_jax.experiment.interrupts import Interrupts
from pulsatrix_jax.experiment.memory import explained_exhaustion
from pulsatrix_jax.experiment.programs import Programs
from pulsatrix_jax.experiment.run import Diverged, Run
from pulsatrix_jax.experiment.training import train_seeds
from pulsatrix_jax.pictures import plots
from pulsatrix_jax.storage.files import local_path
from pulsatrix_jax.storage.folder import RunFolder, list_seeds, read_plan
from pulsatrix_jax.storage.history import History
from pulsatrix_jax.storage.rebuilding import build_from_settings
from pulsatrix_jax.storage.settings import describe_settings


def fit(
    agent: Agent,
    total_steps: int,
    seeds: int | Sequence[int] = 1,
    out: str | os.PathLike[str] | None = None,
    *,
    eval_episodes: int = 100,
    checkpoint_every: int | None = None,
    progress: bool = True,
) -> Run:
    """Train and evaluate several seeds at once. The same call resumes a run in `out`.

    On a JAX environment, seed `s` trains as `train(key_from_seed(s), agent, total_steps)` does.

    Args:
        agent: The agent, on any environment.
        total_steps: Transitions per seed, rounded down to whole updates.
        seeds: A list, or a count of seeds from 0.
        out: A folder for the run's files. It gets a checkpoint at the end, on Ctrl-C or SIGTERM,
            and on the way.
        eval_episodes: Episodes per seed in the final evaluation.
        checkpoint_every: Steps between checkpoints. By default, about a minute's.
        progress: Whether to show a progress bar.

    Returns:
        The finished `Run`.

    Raises:
        Diverged: If training goes NaN or infinite.
    """
    check_agent(agent)
    seeds = list_seeds(seeds)
    num_updates = count_updates(agent, total_steps)
    total_steps = num_updates * agent.steps_per_update
    eval_episodes = checks.check_size("eval_episodes", eval_episodes)
    if checkpoint_every is not None:
        checkpoint_every = checks.check_size("checkpoint_every", checkpoint_every, high=2**62)
        if out is None:
            raise ValueError("checkpoint_every: it needs a folder, so give `out` too")
    folder = None if out is None else RunFolder(local_path("out", out), agent, seeds)
    show_bar = progress and is_first_process()

    claim = folder.claim(total_steps) if folder else contextlib.nullcontext()
    with Interrupts() as interrupts, explained_exhaustion(), claim:
        start = time.perf_counter()
        programs = _programs(folder.agent if folder else agent, seeds)
        interrupts.callback(programs.close)
        if show_bar:
            device = _describe_device(programs)
            print(
                f"{type(agent).__name__} on {_env_name(agent)}; seeds: {len(seeds)}; "
                f"device: {device['device']} x {device['num_devices']}. Compiling...",
                file=sys.stderr,
            )
        if folder and folder.has_checkpoint():
            init, (state, history) = None, folder.load(programs.like)
            folder.check_unfinished(history, total_steps)
        else:
            init, history = programs.compile_init(), History()
        advance, evaluate = programs.compile_advance(), programs.compile_evaluate(eval_episodes)
        state = init() if init else programs.pad(state)
        state = advance(state, 0, 0, num_updates)[0]  # No updates: this waits for the compiler.
        compile_seconds = time.perf_counter() - start

        interrupts.stop_if_received()
        if folder:
            folder.begin(total_steps, history)
        state = train_seeds(
            programs,
            advance,
            state,
            history,
            num_updates=num_updates,
            folder=folder,
            interrupts=interrupts,
            checkpoint_every=checkpoint_every,
            show_bar=show_bar,
        )
        run = _evaluated(programs, evaluate, state, history, eval_episodes, folder, compile_seconds)
        if folder:
            folder.finish(run.summary, functools.partial(_curve, run))
    return run


def load_run(
    out: str | os.PathLike[str], agent: Agent | None = None, *, eval_episodes: int = 100
) -> Run:
    """Load the latest checkpoint of a run, and evaluate it. Nothing is written.

    Args:
        out: The folder that `fit` wrote to.
        agent: The run's agent. It is needed if it has a class, function or array of your own.
        eval_episodes: Episodes per seed.

    Returns:
        The `Run` as far as it has come.
    """
    path = local_path("out", out)
    eval_episodes = checks.check_size("eval_episodes", eval_episodes)
    plan = read_plan(path)
    agent = build_from_settings(plan["settings"]) if agent is None else agent
    if not isinstance(agent, Agent):
        check_agent(agent)
    Agent.check(agent)  # Not its own checks: a run opens even if its settings would now be refused.
    folder = RunFolder(path, agent, plan["seeds"])
    folder.adopt_plan()
    programs = _programs(folder.agent, folder.seeds)
    state, history = folder.load(programs.like)
    evaluate = programs.compile_evaluate(eval_episodes)
    return _evaluated(programs, evaluate, programs.pad(state), history, eval_episodes, folder)


def _programs(agent: Agent, seeds: list[int]) -> Programs:
    return (HostPrograms if isinstance(agent.env, HostEnvironment) else Programs)(agent, seeds)


def _curve(run: Run) -> bytes:
    title = "{agent} on {env}".format(**run.summary)
    return plots.png(plots.learning_curve(run.steps, run.metrics["episode_return"], title), dpi=130)


def _evaluated(
    programs: Programs,
    evaluate: Callable[[State], dict[str, Any]],
    state: State,
    history: History,
    eval_episodes: int,
    folder: RunFolder | None,
    compile_seconds: float = 0.0,
) -> Run:
    agent = programs.agent
    scores = evaluate(state)
    eval_returns = scores.pop("episode_return")
    if not np.isfinite(eval_returns).all():
        raise Diverged(f"evaluation gave NaN or infinite returns: {eval_returns.tolist()}")
    total_steps = history.num_updates * agent.steps_per_update
    summary = {
        "agent": type(agent).__name__,
        "env": _env_name(agent),
        "seeds": programs.seeds,
        "eval_returns": eval_returns.tolist(),
        **{
            name: [x if math.isfinite(x) else None for x in values.tolist()]
            for name, values in scores.items()
        },
        "eval_episodes": eval_episodes,
        "total_steps": total_steps,
        "steps_per_second": total_steps / history.train_seconds,
        "train_seconds": history.train_seconds,
        "compile_seconds": compile_seconds,
        "checkpoint_seconds": history.checkpoint_seconds,
        **_describe_device(programs),
        "jax": jax.__version__,
        "settings": describe_settings(agent),
    }
    out = folder.path if folder else None
    return Run(agent, programs.unpad(state), np.array(history.steps), history.metrics, summary, out)


def _env_name(agent: Agent) -> str:
    """The class, or for another package's task, its own name."""
    return str(getattr(getattr(agent.env, "source", None), "name", type(agent.env).__name__))


def _describe_device(programs: Programs) -> dict[str, Any]:
    devices = programs.placement.mesh.devices
    return {"device": devices[0].device_kind, "num_devices": devices.size}
