"""Time pulsatrix_jax beside its peers. A ratio is the fastest peer's time over ours."""

import dataclasses
import json
import os
import platform
import statistics
import warnings
from importlib import metadata
from pathlib import Path

import jax
import tyro

from benchmarks import agents, buffers, envs, returns
from benchmarks.table import number, print_header, print_line
from benchmarks.timing import Row, Timing, measure

PACKAGES = ("jax", "flax", "rlax", "flashbax", "gymnax", "rejax")
COLUMNS = (
    "work",
    "size",
    "interface",
    "ours, us",
    "peer",
    "peer, us",
    "ratio",
    "spread",
    "x floor",
    "compile, s (ours/peer)",
    "peak MB (ours/peer)",
)


def main(only: tuple[str, ...] = (), /, json_path: Path | None = None) -> None:
    """Print one Markdown table.

    Args:
        only: Run the rows whose name, size and interface contain all of these words.
        json_path: Also write every timing to this file.
    """
    warnings.simplefilter("ignore")
    setup = {
        "device": jax.devices()[0].device_kind,
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        **{package: metadata.version(package) for package in PACKAGES},
    }
    print(", ".join(f"{name} {value}" for name, value in setup.items()), end="\n\n")
    print_header(*COLUMNS)
    results = []
    for row in (*returns.rows(), *envs.rows(), *buffers.rows(), *agents.rows()):
        label = f"{row.name} {row.size} {row.interface}".lower()
        if all(word.lower() in label for word in only):
            timings = measure(row)
            print_line(*_cells(row, timings))
            raw = {name: dataclasses.asdict(timing) for name, timing in timings.items()}
            results.append({"work": row.name, "size": row.size, "interface": row.interface, **raw})
    if json_path:
        json_path.write_text(json.dumps({"setup": setup, "rows": results}, indent=1))


def _cells(row: Row, timings: dict[str, Timing]) -> list[str]:
    ours, floor = timings["ours"], timings.get("floor")
    peers = {name: timing for name, timing in timings.items() if name not in ("ours", "floor")}
    name, peer = min(peers.items(), key=lambda item: item[1].median)
    ratios = [theirs / mine for theirs, mine in zip(peer.seconds, ours.seconds, strict=True)]
    low, middle, high = statistics.quantiles(ratios)

    def pair(attribute: str, scale: float) -> str:
        values = [getattr(timing, attribute) for timing in (ours, peer)]
        return "" if None in values else " / ".join(number(value * scale) for value in values)

    return [
        row.name,
        row.size,
        f"vmap x{row.seeds}" if row.interface == "vmap" else row.interface,
        number(ours.median * 1e6),
        name,
        number(peer.median * 1e6),
        f"{middle:.2f}",
        f"{low:.2f}-{high:.2f}",
        f"{ours.median / floor.median:.1f}" if floor else "",
        pair("compile_seconds", 1),
        pair("peak_bytes", 1e-6),
    ]


if __name__ == "__main__":
    tyro.cli(main)
