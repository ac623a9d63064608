"""The `pulsatrix-jax` command."""

import contextlib
import dataclasses
import itertools
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import platformdirs
import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from pulsatrix_jax.agents import presets
from pulsatrix_jax.agents.base import Agent
from pulsatrix_jax.core import checks
from pulsatrix_jax.envs.registry import ENVIRONMENTS
from pulsatrix_jax.experiment.cluster import Cluster
from pulsatrix_jax.experiment.compilation_cache import compilation_cache
from pulsatrix_jax.experiment.fit import fit, load_run
from pulsatrix_jax.experiment.folder import MAX_SEEDS, read_plan
from pulsatrix_jax.experiment.interrupts import Interrupts
from pulsatrix_jax.experiment.processes import first_seed_here, is_first_process, on_first_process
from pulsatrix_jax.experiment.rebuilding import build_from_settings
from pulsatrix_jax.experiment.run import Diverged, Run
from pulsatrix_jax.experiment.video import check_video, write_video
from pulsatrix_jax.interop.presets import pair_names, preset

PROGRAM = "pulsatrix-jax"
USAGE = f"""\
usage: {PROGRAM} train AGENT ENV [--seeds N] [--total-steps N] [--out DIR] [more flags]
       {PROGRAM} train AGENT ENV --help    every flag, with its preset value
       {PROGRAM} evaluate DIR [--eval-episodes N] [--video]
       {PROGRAM} list                      the pairs that have a preset

agents: {", ".join(presets.AGENTS)}
environments: {", ".join(ENVIRONMENTS)},
    or another package's, as in gymnax:Breakout-MinAtar, playground:CartpoleBalance, brax:ant

Training again with the same --out resumes. To share one run between processes, start each with
    --coordinator HOST:PORT --num-processes N --process-id I [--bind-address HOST:PORT]
or with --distributed, where JAX detects the cluster."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Evaluation:
    eval_episodes: int = 100
    """Episodes per seed in the evaluation."""
    video: bool = False
    """Draw an episode of the first seed, as episode.gif in the run's folder."""


@dataclasses.dataclass(frozen=True)
class TrainOptions(_Evaluation):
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


@dataclasses.dataclass(frozen=True)
class EvaluateOptions(_Evaluation):
    """Load the latest checkpoint of a run, and evaluate it."""

    folder: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="DIR")]
    """The run's folder."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    names = arguments[:1] if arguments[:1] == ["evaluate"] else arguments[:3]
    if not arguments or {"-h", "--help"} & set(names):
        print(USAGE)
        return 0
    try:
        command = checks.match_name("command", arguments[0], _COMMANDS)
        cluster, arguments = tyro.cli(
            Cluster, args=arguments[1:], return_unknown_args=True, add_help=False, prog=PROGRAM
        )
        cluster.join()  # Before JAX first computes, as building an environment may.
        with compilation_cache(platformdirs.user_cache_dir(PROGRAM)), Interrupts():
            _COMMANDS[command](arguments)
    except (ValueError, OSError, MemoryError, ModuleNotFoundError, Diverged) as error:
        print(f"{PROGRAM}: error: {str(error) or 'out of memory'}", file=sys.stderr)
        return 1 if isinstance(error, Diverged) else 2
    except KeyboardInterrupt:
        print(f"{PROGRAM}: interrupted", file=sys.stderr)
        return 130
    return 0


def _list(arguments: list[str]) -> None:
    if arguments:
        raise ValueError(f"list takes no arguments, got {arguments[0]!r}")
    for agent, envs in presets.SETTINGS.items():
        for env, (total_steps, _) in envs.items():
            print(f"{agent:<10}{env:<26}{total_steps:>10,} steps")


def _train(arguments: list[str]) -> None:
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
        registry=_registry,
    )
    count = checks.check_size("seeds", options.seeds, high=MAX_SEEDS)
    seeds = range(options.first_seed, options.first_seed + count)
    if options.video:
        check_video(options.agent, options.out)
    with _folder(options.out, "-".join(pair).replace(":", "-")) as out:
        run = fit(
            options.agent,
            options.total_steps,
            seeds,
            out,
            eval_episodes=options.eval_episodes,
            checkpoint_every=options.checkpoint_every,
        )
    _report(run, out, options.video)


def _evaluate(arguments: list[str]) -> None:
    options = tyro.cli(
        EvaluateOptions, args=arguments, prog=f"{PROGRAM} evaluate", registry=_registry
    )
    if options.video:
        settings = read_plan(options.folder.expanduser())["settings"]
        check_video(build_from_settings(settings), options.folder)
    run = load_run(options.folder, eval_episodes=options.eval_episodes)
    _report(run, options.folder, options.video)


def _report(run: Run, out: Path, video: bool) -> None:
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
    if video:
        write_video(run.agent, state, out)
    print(f"Files: {out}")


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


_COMMANDS = {"train": _train, "evaluate": _evaluate, "list": _list}
_registry = ConstructorRegistry()


@_registry.primitive_rule
def _whole_numbers(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec | None:
    if info.type is not int:
        return None
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar="INT",
        instance_from_str=lambda words: _read_whole_number(words[0]),
        is_instance=lambda value: isinstance(value, int),
        str_from_instance=lambda value: [str(value)],
    )


def _read_whole_number(text: str) -> int:
    """Read `100000`, `100_000` or `1e5`."""
    number = float(text)
    if not number.is_integer():
        raise ValueError(f"expected a whole number, got {text!r}")
    return int(number)
