"""`pulsatrix-jax train`."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import tyro

from pulsatrix_jax.agents.base import Agent
from pulsatrix_jax.cli.parsing import PROGRAM, registry
from pulsatrix_jax.cli.report import Evaluation, report
from pulsatrix_jax.core import checks
from pulsatrix_jax.core.processes import is_first_process, on_first_process
from pulsatrix_jax.experiment.fit import fit
from pulsatrix_jax.interop.presets import pair_names, preset
from pulsatrix_jax.pictures.video import check_video
from pulsatrix_jax.storage.folder import MAX_SEEDS


@dataclasses.dataclass(frozen=True)
class TrainOptions(Evaluation):
    """Train an agent from its preset, evaluate it, and write the run's files."""

    agent: Annotated[Agent, tyro.conf.arg(name="")]
    total_steps: int
    """Transitions per seed, over all its environments; rounded down to whole updates."""
    seeds: int = 1
    """How many seeds to train at once."""
    first_seed: int = 0
    """The seeds count up from this one."""
    out: Path | None = None
    """The folder for the run's files, or of a run to resume. By default, a new one under runs/."""
    checkpoint_every: int | None = None
    """Steps between checkpoints. By default, there is one about once a minute."""


def run(arguments: list[str]) -> None:
    """Run the subcommand on the words that follow its name."""
    names, flags = arguments[:2], arguments[2:]
    if len(names) < 2 or any(name.startswith("-") for name in names):
        raise ValueError(
            f"name the agent and environment first, as in: {PROGRAM} train ppo cartpole"
        )
    pair = pair_names(*names)
    options = tyro.cli(
        TrainOptions,
        args=flags,
        default=TrainOptions(*preset(*pair)),
        prog=f"{PROGRAM} train {' '.join(pair)}",
        config=(tyro.conf.AvoidSubcommands, tyro.conf.SuppressFixed),
        registry=registry,
    )
    count = checks.check_size("seeds", options.seeds, high=MAX_SEEDS)
    seeds = range(options.first_seed, options.first_seed + count)
    if options.video:
        check_video(options.agent, options.out)
    with _folder(options.out, re.sub(r"[^\w.]", "-", "-".join(pair))) as out:
        result = fit(
            options.agent,
            options.total_steps,
            seeds,
            out,
            eval_episodes=options.eval_episodes,
            checkpoint_every=options.checkpoint_every,
        )
    report(result, out, options.video)


@contextlib.contextmanager
def _folder(chosen: Path | None, name: str) -> Iterator[Path]:
    """Give the chosen folder, or claim the first free `runs/NAME-N` for as long as it is used."""
    if chosen is not None:
        yield chosen
        return

    def claim() -> str:
        Path("runs").mkdir(exist_ok=True)
        for number in itertools.count(1):
            with contextlib.suppress(FileExistsError):
                (path := Path("runs", f"{name}-{number}")).mkdir()
                break
        return str(path)

    path = Path(on_first_process(claim))
    try:
        yield path
    finally:
        if is_first_process() and not any(path.iterdir()):
            path.rmdir()
