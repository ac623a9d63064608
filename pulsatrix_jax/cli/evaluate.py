"""`pulsatrix-jax evaluate`."""

import dataclasses
import importlib
from pathlib import Path
from typing import Annotated

import tyro

from pulsatrix_jax.cli.parsing import PROGRAM, registry
from pulsatrix_jax.cli.report import Evaluation, report
from pulsatrix_jax.experiment.fit import load_run
from pulsatrix_jax.pictures.video import check_video
from pulsatrix_jax.storage.folder import read_plan
from pulsatrix_jax.storage.rebuilding import build_from_settings


@dataclasses.dataclass(frozen=True)
class EvaluateOptions(Evaluation):
    """Load the latest checkpoint of a run, and evaluate it."""

    folder: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="DIR")]
    """The run's folder."""
    module: str | None = None
    """A module to import first, which registers the run's Gymnasium environment."""


def run(arguments: list[str]) -> None:
    """Run the subcommand on the words that follow its name."""
    options = tyro.cli(
        EvaluateOptions, args=arguments, prog=f"{PROGRAM} evaluate", registry=registry
    )
    if options.module:
        importlib.import_module(options.module)
    if options.video:
        settings = read_plan(options.folder.expanduser())["settings"]
        check_video(build_from_settings(settings), options.folder)
    result = load_run(options.folder, eval_episodes=options.eval_episodes)
    report(result, options.folder, options.video)
