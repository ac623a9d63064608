"""The compiled calls of a run, for all of its seeds, on all devices.

Seeds are spread over the devices. If an agent has several shards, those are spread instead.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pulsatrix_jax.agents.base import Agent, Metrics, evaluate, run_update
from pulsatrix_jax.core import shards
from pulsatrix_jax.core.keys import key_from_seed
from pulsatrix_jax.core.nans import is_debugging_nans
from pulsatrix_jax.core.types import PyTree
from pulsatrix_jax.experiment import memory


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where a run's seeds lie. Rows past `num_seeds` repeat the last, to even out the devices."""

    mesh: Mesh
    spreads_seeds: bool
    num_seeds: int

    @classmethod
    def choose(cls, agent: Agent, num_seeds: int) -> "Placement":
        if agent.num_shards > 1:
            return cls(shards.shard_mesh(agent.num_shards), False, num_seeds)
        count = len(shards.usable_devices())
        if jax.process_count() == 1:  # Leave out a device that would get only repeats.
            count = math.ceil(num_seeds / math.ceil(num_seeds / count))
        return cls(shards.device_mesh(count), count > 1, num_seeds)

    def pad(self, tree: PyTree) -> PyTree:
        extra = -self.num_seeds % self.mesh.size if self.spreads_seeds else 0
        rows = np.arange(self.num_seeds + extra).clip(max=self.num_seeds - 1)
        return jax.tree.map(lambda x: x[rows], tree) if extra else tree

    def unpad(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x[: self.num_seeds], tree)

    def over_devices(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Run `function(rows, *shared)` on each device's own seeds. They never communicate."""
        if not self.spreads_seeds:
            return function
        rows = PartitionSpec(shards.DEVICE_AXIS)
        return lambda first, *shared: jax.shard_map(
            function,
            mesh=self.mesh,
            in_specs=(rows, *[PartitionSpec()] * len(shared)),
            out_specs=rows,
            check_vma=False,
        )(first, *shared)

    def shardings(self, agent: Agent, state: PyTree) -> PyTree:
        """The sharding of each leaf of a state that has a row per seed; None on one device."""
        if self.mesh.size == 1:
            return jax.tree.map(lambda _: None, state)
        if self.spreads_seeds:
            is_even = len(state.key) % self.mesh.size == 0
            specs = shards.partition_specs(0 if is_even else None)
        else:
            specs = shards.partition_specs(agent.shard_axes(state), leading=1)
        return jax.tree.map(
            lambda spec, part: jax.tree.map(lambda _: NamedSharding(self.mesh, spec), part),
            specs,
            state,
        )

    @property
    def everywhere(self) -> NamedSharding | None:
        """The sharding of a result that every process reads."""
        return None if self.mesh.size == 1 else NamedSharding(self.mesh, PartitionSpec())


class Programs:
    """Initialise, advance and evaluate an agent's seeds. A working state has padded rows."""

    def __init__(self, agent: Agent, seeds: list[int]) -> None:
        self.agent, self.seeds = agent, seeds
        self.placement = Placement.choose(agent, len(seeds))
        self._rows = self.placement.pad(np.array(seeds, np.uint32))
        shapes = jax.eval_shape(functools.partial(_init, self.placement), agent, self._rows)
        self._working = self._placed(shapes)
        self._check_fits(
            "the run's state", sum(map(_bytes_per_device, jax.tree.leaves(self._working)))
        )
        self.like = self._placed(jax.eval_shape(self.placement.unpad, shapes))
        """The shapes and shardings of the state that is saved and returned."""

    def compile_init(self) -> Callable[[], Any]:
        """Start compiling `init() -> state`."""
        jitted = jax.jit(_init, static_argnums=0, out_shardings=_shardings(self._working))
        compiled = self._compile(jitted, self._rows)
        return lambda: compiled(self._rows)

    def pad(self, state: Any) -> Any:
        """Turn a saved state into a working one."""
        return self._convert(self.placement.pad, state, self._working)

    def unpad(self, state: Any) -> Any:
        """Turn a working state into one with a row for each seed."""
        return self._convert(self.placement.unpad, state, self.like)

    def compile_advance(self) -> Callable[[Any, int, int, int], tuple[Any, Metrics, Any]]:
        """Start compiling `advance(state, first, stop, updates) -> (state, metrics, finite)`."""
        outputs = _shardings(self._working), self.placement.everywhere
        jitted = jax.jit(_advance, static_argnums=0, donate_argnums=2, out_shardings=outputs)
        compiled = self._compile(jitted, self._working, 0, 0, 1)

        def advance(state: Any, *bounds: int) -> tuple[Any, Metrics, Any]:
            state, report = compiled(state, *bounds)
            return state, *jax.device_get(report)

        return advance

    def compile_evaluate(self, num_episodes: int) -> Callable[[Any], tuple[np.ndarray, Metrics]]:
        """Start compiling `evaluate(state) -> (mean returns, scores)`."""
        function = _evaluating(num_episodes)
        jitted = jax.jit(function, static_argnums=0, out_shardings=self.placement.everywhere)
        compiled = self._compile(jitted, self._working)
        return lambda state: jax.device_get(compiled(state))

    def _compile(self, jitted: Any, *examples: Any) -> Callable[..., Any]:
        """Compile `jitted(placement, agent, ...)` in a thread, while this one traces the next."""
        if jax.config.jax_disable_jit or is_debugging_nans():  # type: ignore[attr-defined]
            # Both work by running the Python code again, which a compiled program cannot.
            return functools.partial(jitted, self.placement, self.agent)
        pool = ThreadPoolExecutor(1)
        compiling = pool.submit(jitted.lower(self.placement, self.agent, *examples).compile)
        pool.shutdown(wait=False)

        @functools.cache
        def program() -> jax.stages.Compiled:
            if use := compiling.result().memory_analysis():
                outputs = use.output_size_in_bytes - use.alias_size_in_bytes
                self._check_fits("the run's work", outputs + use.temp_size_in_bytes)
            return compiling.result()

        return lambda *arguments: program()(self.agent, *arguments)

    def _check_fits(self, what: str, bytes_per_device: int) -> None:
        memory.check_fits(what, bytes_per_device, self.placement.mesh.local_devices)

    def _convert(self, function: Callable[[Any], Any], state: Any, like: Any) -> Any:
        if len(self._rows) == self.placement.num_seeds:
            return state
        return jax.jit(function, out_shardings=_shardings(like))(state)

    def _placed(self, shapes: PyTree) -> PyTree:
        return jax.tree.map(
            lambda x, sharding: x.update(sharding=sharding),
            shapes,
            self.placement.shardings(self.agent, shapes),
        )


def _bytes_per_device(x: jax.ShapeDtypeStruct) -> int:
    shape = x.sharding.shard_shape(x.shape) if x.sharding else x.shape
    return math.prod(shape) * x.dtype.itemsize


def _shardings(shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.sharding, shapes)


def _init(placement: Placement, agent: Agent, seeds: Array) -> Any:
    one_seed = jax.vmap(lambda seed, agent: agent.init(key_from_seed(seed)), (0, None))
    return placement.over_devices(one_seed)(seeds, agent)


def _advance(placement: Placement, agent: Agent, state: Any, *bounds: Array) -> tuple[Any, Any]:
    state, *report = placement.over_devices(_update_seeds)(state, agent, *bounds)
    return state, placement.unpad(report)


def _update_seeds(
    state: Any, agent: Agent, first: Array, stop: Array, num_updates: Array
) -> tuple[Any, Metrics, dict[str, Array]]:
    """Make updates `first` to `stop - 1`. The bounds are traced, so one program serves all."""

    @jax.jit
    def update(index: Array, state: Any) -> tuple[Any, Metrics]:
        return jax.vmap(lambda state: run_update(agent, state, index, num_updates))(state)

    blank = jax.tree.map(jnp.zeros_like, update.eval_shape(first, state)[1])
    state, metrics = lax.fori_loop(first, stop, lambda i, c: update(i, c[0]), (state, blank))
    # NumPy's files cannot hold bfloat16.
    metrics = {
        name: x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x for name, x in metrics.items()
    }
    return state, metrics, _finite_params(state.params)


def _finite_params(params: PyTree) -> dict[str, Array]:
    """For each top-level part of the parameters, whether each seed's are all finite."""
    parts: dict[str, Array] = {}
    for path, x in jax.tree.leaves_with_path(params):
        name = "params" + jax.tree_util.keystr(path[:1])
        parts[name] = parts.get(name, True) & jnp.isfinite(x).reshape(len(x), -1).all(1)
    return parts


@functools.cache  # The same function each time, so that jit knows it.
def _evaluating(num_episodes: int) -> Callable[..., Any]:
    def one_seed(state: Any, agent: Agent) -> tuple[Array, Metrics]:
        return evaluate(state.key, agent, state, num_episodes).mean(), agent.scores(state)

    def _evaluate(placement: Placement, agent: Agent, state: Any) -> Any:
        return placement.unpad(placement.over_devices(jax.vmap(one_seed, (0, None)))(state, agent))

    return _evaluate
