"""Where a run lies: seeds are spread over the devices, or an agent's shards if it has several."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pulsatrix_jax.agents.base import Agent
from pulsatrix_jax.core import shards
from pulsatrix_jax.core.types import PyTree
from pulsatrix_jax.envs.host import HostEnvironment


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where a run's seeds lie. Rows past `num_seeds` repeat the last, to even out the devices."""

    mesh: Mesh
    spreads_seeds: bool
    num_seeds: int

    @classmethod
    def choose(cls, agent: Agent, num_seeds: int) -> "Placement":
        if isinstance(agent.env, HostEnvironment):
            if agent.num_shards > 1 or jax.process_count() > 1:
                raise ValueError("env: a host environment takes one shard, in one process")
            return cls(shards.device_mesh(1), False, num_seeds)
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
