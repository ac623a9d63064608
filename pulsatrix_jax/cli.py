"""The `pulsatrix-jax` command."""

import contextlib
import dataclasses
import itertools
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from pulsatrix_jax.agents import presets
from pulsatrix_jax.agents.base import Agent
from pulsatrix_jax.core import checks
from pulsatrix_jax.envs.registry import ENVIRONMENTS
from pulsatrix_jax.experiment.fit import MAX_SEEDS, Diverged, fit

PROGRAM = "pulsatrix-jax"
USAGE = f"""\
usage: {PROGRAM} train AGENT ENV [--seeds N] [--total-steps N] [--out DIR] [more flags]
       {PROGRAM} train AGENT ENV --help    every flag, with its preset value
       {PROGRAM} list                      the pairs that have a preset

agents: {", ".join(presets.AGENTS)}
environments: {", ".join(ENVIRONMENTS)}"""


@dataclasses.dataclass(frozen=True)
class Options:
    """Train an agent from its preset, evaluate it, and write the run's files."""

    agent: Annotated[Agent, tyro.conf.arg(name="")]
    total_steps: int
    """Transitions per seed, over all its environments; rounded down to whole updates."""
    seeds: int = 1
    """How many seeds to train at once."""
    first_seed: int = 0
    """The seeds count up from this one."""
    out: Path | None = None
    """The folder for the run's files. By default, a new one under runs/."""
    eval_episodes: int = 100
    """Episodes per seed in the final evaluation."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if not arguments or {"-h", "--help"} & set(arguments[:3]):
        print(USAGE)
        return 0
    try:
        command = checks.match_name("command", arguments[0], _COMMANDS)
        _COMMANDS[command](arguments[1:])
    except (ValueError, OSError, Diverged) as error:
        print(f"{PROGRAM}: error: {error}", file=sys.stderr)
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
    pair = presets.pair_names(*names)
    options = tyro.cli(
        Options,
        args=flags,
        default=Options(*presets.preset(*pair)),
        prog=f"{PROGRAM} train {' '.join(pair)}",
        config=(tyro.conf.AvoidSubcommands, tyro.conf.SuppressFixed),
        registry=_registry,
    )
    count = checks.check_size("seeds", options.seeds, high=MAX_SEEDS)
    seeds = range(options.first_seed, options.first_seed + count)
    with _folder(options.out, "-".join(pair)) as out:
        run = fit(
            options.agent, options.total_steps, seeds, out, eval_episodes=options.eval_episodes
        )
    returns = run.summary["eval_returns"]
    print(f"Evaluation return by seed: {', '.join(f'{value:.4g}' for value in returns)}")
    print(f"Median {statistics.median(returns):.4g} after {run.summary['total_steps']:,} steps")
    if "total_variation" in run.summary:
        distances = ", ".join(f"{value:.3g}" for value in run.summary["total_variation"])
        print(f"Total variation from the target by seed: {distances}")
    print(f"Files: {out}")


@contextlib.contextmanager
def _folder(chosen: Path | None, name: str) -> Iterator[Path]:
    """Give the chosen folder, or claim the first free `runs/NAME-N` for as long as it is used."""
    if chosen is not None:
        yield chosen
        return
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        path = Path("runs", f"{name}-{number}")
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    try:
        yield path
    finally:
        if not any(path.iterdir()):
            path.rmdir()


_COMMANDS = {"train": _train, "list": _list}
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
