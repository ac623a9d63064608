"""The compiled calls of a run, for all of its seeds, on all devices."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pulsatrix_jax.agents.base import Agent, State
from pulsatrix_jax.agents.evaluation import play_episodes
from pulsatrix_jax.agents.training import run_update
from pulsatrix_jax.core.keys import key_from_seed
from pulsatrix_jax.core.nans import is_debugging_nans
from pulsatrix_jax.core.types import Metrics, PyTree
from pulsatrix_jax.experiment import memory
from pulsatrix_jax.experiment.placement import Placement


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

    def compile_init(self) -> Callable[[], State]:
        """Start compiling `init() -> state`."""
        jitted = jax.jit(_init, static_argnums=0, out_shardings=_shardings(self._working))
        compiled = self._compile(jitted, self._rows)
        return lambda: compiled(self._rows)

    def pad(self, state: State) -> State:
        """Turn a saved state into a working one."""
        return self._convert(self.placement.pad, state, self._working)

    def unpad(self, state: State) -> State:
        """Turn a working state into one with a row for each seed."""
        return self._convert(self.placement.unpad, state, self.like)

    def compile_advance(self) -> Callable[[State, int, int, int], tuple[State, Metrics, Any]]:
        """Start compiling `advance(state, first, stop, updates) -> (state, metrics, finite)`."""
        outputs = _shardings(self._working), self.placement.everywhere
        jitted = jax.jit(_advance, static_argnums=0, donate_argnums=2, out_shardings=outputs)
        compiled = self._compile(jitted, self._working, 0, 0, 1)

        def advance(state: State, *bounds: int) -> tuple[State, Metrics, Any]:
            state, report = compiled(state, *bounds)
            return state, *jax.device_get(report)

        return advance

    def compile_evaluate(self, num_episodes: int) -> Callable[[State], Metrics]:
        """Start compiling `evaluate(state)`, which gives each seed's `score_seed`."""
        function = _evaluating(num_episodes)
        jitted = jax.jit(function, static_argnums=0, out_shardings=self.placement.everywhere)
        compiled = self._compile(jitted, self._working)
        return lambda state: jax.device_get(compiled(state))

    def close(self) -> None:
        """Release what the programs hold outside JAX."""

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

    def _convert(self, function: Callable[[State], State], state: State, like: State) -> Any:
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


def _advance(placement: Placement, agent: Agent, state: State, *bounds: Array) -> tuple[Any, Any]:
    state, *report = placement.over_devices(_update_seeds)(state, agent, *bounds)
    return state, placement.unpad(report)


def _update_seeds(
    state: State, agent: Agent, first: Array, stop: Array, num_updates: Array
) -> tuple[State, Metrics, dict[str, Array]]:
    """Make updates `first` to `stop - 1`. The bounds are traced, so one program serves all."""

    @jax.jit
    def update(index: Array, state: State) -> tuple[State, Metrics]:
        return jax.vmap(lambda state: run_update(agent, state, index, num_updates))(state)

    blank = jax.tree.map(jnp.zeros_like, update.eval_shape(first, state)[1])
    state, metrics = lax.fori_loop(first, stop, lambda i, c: update(i, c[0]), (state, blank))
    return state, *report_on(state, metrics)


def report_on(state: State, metrics: Metrics) -> tuple[Metrics, dict[str, Array]]:
    """What the host reads of all seeds: their metrics, and whether their parameters are finite."""
    # NumPy's files cannot hold bfloat16.
    metrics = {
        name: x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x for name, x in metrics.items()
    }
    return metrics, _finite_params(state.params)


def _finite_params(params: PyTree) -> dict[str, Array]:
    """For each top-level part of the parameters, whether each seed's are all finite."""
    parts: dict[str, Array] = {}
    for path, x in jax.tree.leaves_with_path(params):
        name = "params" + jax.tree_util.keystr(path[:1])
        parts[name] = parts.get(name, True) & jnp.isfinite(x).reshape(len(x), -1).all(1)
    return parts


def score_seed(state: State, agent: Agent, num_episodes: int) -> Metrics:
    """One seed's means over an evaluation, and the agent's own scores."""
    episodes = play_episodes(state.key, agent, state, num_episodes)
    return jax.tree.map(jnp.mean, episodes) | agent.scores(state)


@functools.cache  # The same function each time, so that jit knows it.
def _evaluating(num_episodes: int) -> Callable[..., Any]:
    one_seed = functools.partial(score_seed, num_episodes=num_episodes)

    def _evaluate(placement: Placement, agent: Agent, state: State) -> State:
        return placement.unpad(placement.over_devices(jax.vmap(one_seed, (0, None)))(state, agent))

    return _evaluate
