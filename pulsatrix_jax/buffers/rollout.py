"""A `[num_steps, num_envs]` table of on-policy steps, filled in any order."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, ShapeDtypeStruct

from pulsatrix_jax.buffers import tables
from pulsatrix_jax.buffers.display import rollout_html, rollout_repr, tree_nbytes
from pulsatrix_jax.buffers.fields import Fields
from pulsatrix_jax.buffers.tables import Viewed
from pulsatrix_jax.core import checks, trees
from pulsatrix_jax.core.stored import Block, Codec, path_name
from pulsatrix_jax.core.transition import Transition
from pulsatrix_jax.core.trees import following
from pulsatrix_jax.core.types import PyTree
from pulsatrix_jax.returns.advantages import gae, standardize, vtrace

# The argument of `add` that fills each table.
_TABLES = {
    "observation": "stored_observations",
    "action": "stored_actions",
    "reward": "rewards",
    "value": "values",
    "log_prob": "log_probs",
    "terminated": "terminated",
    "truncated": "truncated",
    "final_value": "final_values",
    "has_final_value": "has_final_value",
    "written": "written",
}


class RolloutBatch(struct.PyTreeNode):
    """Flat rows for learning, where `row = step * num_envs + env`. `mask` marks those to use."""

    observations: PyTree
    actions: PyTree
    old_log_probs: Array
    old_values: Array
    advantages: Array
    returns: Array
    mask: Array


class RolloutBuffer(struct.PyTreeNode, repr=False):
    """Steps of one rollout and their advantages. Unwritten cells never enter an estimate.

    Every field is a table with leading axes `[num_steps, num_envs]`. Set one with `replace`.
    """

    stored_observations: PyTree
    stored_actions: PyTree
    rewards: Array
    values: Array
    log_probs: Array
    terminated: Array
    truncated: Array
    final_values: Array
    has_final_value: Array
    written: Array
    advantages: Array
    returns: Array
    excluded: Array
    """The written cells that the latest estimate left out, for lying past its `valid_steps`."""
    fields: Fields = struct.field(pytree_node=False)

    @classmethod
    def create(cls, num_steps: int, num_envs: int, obs_dim: int) -> Self:
        """An empty buffer for float32 observation rows and discrete actions."""
        observation = ShapeDtypeStruct((checks.check_size("obs_dim", obs_dim),), jnp.float32)
        return cls.like(Transition(observation, np.int32(0), 0, 0, False), num_steps, num_envs)

    @classmethod
    def like(cls, example: Transition, num_steps: int, num_envs: int) -> Self:
        """An empty buffer for observations and actions like those of one `example` transition."""
        if not isinstance(example, Transition):
            raise ValueError(f"example: expected a Transition, got {type(example).__name__}")
        shape = checks.check_size("num_steps", num_steps), checks.check_size("num_envs", num_envs)
        checks.check_size("num_steps * num_envs", shape[0] * shape[1])
        fields = Fields.of(
            {"observation": example.observation, "action": example.action}
            | dict.fromkeys(("reward", "value", "log_prob", "final_value"), np.float32(0))
            | dict.fromkeys(("terminated", "truncated", "has_final_value", "written"), False)
        )
        cells = tables.empty(fields.example(), shape)
        return cls(
            **{_TABLES[name]: table for name, table in cells.items()},
            advantages=jnp.zeros(shape, jnp.float32),
            returns=jnp.zeros(shape, jnp.float32),
            excluded=jnp.zeros(shape, bool),
            fields=fields,
        )

    @property
    def observations(self) -> PyTree:
        """The table of observations."""
        return tables.viewed_like(self.stored_observations, self.fields.example()["observation"])

    @property
    def actions(self) -> PyTree:
        """The table of actions."""
        return tables.viewed_like(self.stored_actions, self.fields.example()["action"])

    @property
    def shape(self) -> tuple[int, int, int]:
        """`(num_steps, num_envs, obs_dim)`."""
        obs_dim = sum(x.size for x in jax.tree.leaves(self.fields.example()["observation"]))
        return self.written.shape[-2], self.written.shape[-1], obs_dim

    @property
    def obs_shape(self) -> tuple[int, int]:
        """`(num_steps * num_envs, obs_dim)`: the observations as a network's input."""
        num_steps, num_envs, obs_dim = self.shape
        return num_steps * num_envs, obs_dim

    @property
    def size(self) -> Array:
        """How many cells are written."""
        return self.written.sum((-2, -1), dtype=jnp.int32)

    @property
    def is_empty(self) -> Array:
        """Whether no cell is written."""
        return self.size == 0

    @property
    def nbytes(self) -> int:
        """The bytes that the tables take."""
        return tree_nbytes(self)

    def __repr__(self) -> str:
        return rollout_repr(self)

    def _repr_html_(self) -> str:
        return rollout_html(self)

    def reset(self) -> Self:
        """Return an empty buffer of the same shape."""
        return jax.tree.map(jnp.zeros_like, self)

    def add(
        self,
        step: Any,
        env_id: Any,
        observation: PyTree,
        action: PyTree,
        reward: Any,
        value: Any,
        log_prob: Any,
        terminated: Any,
        truncated: Any,
        final_value: Any = None,
    ) -> Self:
        """Write one cell. `final_value` is the value of a truncated episode's last observation."""
        index = tuple(map(tables.check_index, ("step", "env_id"), (step, env_id), self.shape))
        cell = (observation, action, reward, value, log_prob, terminated, truncated)
        return _write(self, index, self._flatten(cell, final_value))

    def add_step(
        self,
        step: Any,
        observation: PyTree,
        action: PyTree,
        reward: Any,
        value: Any,
        log_prob: Any,
        terminated: Any,
        truncated: Any,
        final_value: Any = None,
    ) -> Self:
        """`add` for all environments at once: every argument has a leading `num_envs` axis."""
        row = (observation, action, reward, value, log_prob, terminated, truncated)
        index = tables.check_index("step", step, self.shape[0])
        return _write(self, (index,), self._flatten(row, final_value))

    def compute_advantages(self, last_values: Any, gamma: Any, gae_lambda: Any) -> Self:
        """Fill `advantages` and `returns` by GAE. `last_values` follow each last written row."""
        return self._estimate(gae, self.shape[0], last_values, gamma=gamma, gae_lambda=gae_lambda)

    def compute_advantages_partial(
        self, valid_steps: Any, last_values: Any, gamma: Any, gae_lambda: Any
    ) -> Self:
        """`compute_advantages` over the first `valid_steps` rows, a count that may be traced."""
        valid_steps, valid = tables.check_index("valid_steps", valid_steps, self.shape[0] + 1)
        new = self._estimate(gae, valid_steps, last_values, gamma=gamma, gae_lambda=gae_lambda)
        names = ("advantages", "returns", "excluded")
        return self.replace(
            **{n: jnp.where(valid, getattr(new, n), getattr(self, n)) for n in names}
        )

    def compute_vtrace_advantages(
        self,
        target_log_probs: Any,
        last_values: Any,
        gamma: Any,
        rho_bar: Any = 1.0,
        c_bar: Any = 1.0,
    ) -> Self:
        """Fill `advantages` and `returns` by V-trace, taking `log_probs` as the behaviour's."""
        return self._estimate(
            vtrace,
            self.shape[0],
            last_values,
            behavior_log_probs=self.log_probs,
            target_log_probs=target_log_probs,
            gamma=gamma,
            rho_bar=rho_bar,
            c_bar=c_bar,
        )

    def normalize_advantages(self) -> Self:
        """Give the advantages of the estimated cells mean 0 and standard deviation 1."""
        return self.replace(advantages=standardize(self.advantages, self._usable))

    def get_batch(self) -> RolloutBatch:
        """Return every cell, written or not."""
        return self.get_filled_batch(self.shape[0])

    def get_filled_batch(self, valid_steps: int) -> RolloutBatch:
        """Return the cells of the first `valid_steps` rows, a count that must be static."""
        valid_steps = checks.check_size("valid_steps", valid_steps, low=0, high=self.shape[0])
        batch = RolloutBatch(
            observations=self.observations,
            actions=self.actions,
            old_log_probs=self.log_probs,
            old_values=self.values,
            advantages=self.advantages,
            returns=self.returns,
            mask=self._usable,
        )
        return trees.merge_leading_axes(jax.tree.map(lambda x: x[:valid_steps], batch))

    def shard_axes(self) -> int:
        """Each shard has a buffer of its own."""
        return 0

    def stored_blocks(self, name: str) -> Iterator[Block]:
        """On disk, each table has its public name and dtype."""
        example = self.fields.example()
        dtypes = iter(jax.tree.leaves([example["observation"], example["action"]]))
        for path, leaf in jax.tree.leaves_with_path(self):
            dtype = next(dtypes, leaf).dtype
            codec = Codec() if dtype == leaf.dtype else Viewed(dtype, leaf.dtype)
            table = path_name(path).removeprefix("stored_")
            yield Block([f"{name}.{table}"], [leaf], codec, leaf.ndim)

    @property
    def _usable(self) -> Array:
        return self.written & ~self.excluded

    def _flatten(self, arguments: tuple[Any, ...], final_value: Any) -> list[Any]:
        final = (0.0, False) if final_value is None else (final_value, True)
        return self.fields.flatten(dict(zip(_TABLES, (*arguments, *final, True), strict=True)))

    def _estimate(
        self, estimator: Callable[..., Any], valid_steps: Any, last_values: Any, **options: Any
    ) -> Self:
        last_values = checks.check_shape("last_values", last_values, (self.shape[1],))
        next_values, mask = _bootstraps(self, valid_steps, last_values)
        advantages, returns = estimator(
            rewards=self.rewards,
            values=self.values,
            next_values=next_values,
            terminated=self.terminated,
            truncated=self.truncated,
            mask=mask,
            **options,
        )
        return self.replace(
            advantages=advantages.astype(jnp.float32),
            returns=returns.astype(jnp.float32),
            excluded=self.written & ~mask,
        )


@jax.jit
def _write(buffer: RolloutBuffer, index: tuple[tables.Index, ...], values: list[Any]) -> Any:
    values = buffer.fields.conform(values, buffer.written.shape[len(index) :])
    cells = {_TABLES[name]: cell for name, cell in buffer.fields.unflatten(values).items()}
    return buffer.replace(**tables.write({n: getattr(buffer, n) for n in cells}, index, cells))


@jax.jit
def _bootstraps(
    buffer: RolloutBuffer, valid_steps: Array, last_values: Array
) -> tuple[Array, Array]:
    """Return the value that follows each cell, and the cells that count."""
    steps = jnp.arange(buffer.shape[0], dtype=jnp.int32)[:, None]
    mask = buffer.written & (steps < jnp.asarray(valid_steps, jnp.int32))
    is_last = steps == jnp.where(mask, steps, -1).max(0, keepdims=True)
    # Before a gap the successor is unknown, as it is for a truncation without `final_value`.
    next_values = jnp.where(following(mask), following(buffer.values), buffer.values)
    next_values = jnp.where(is_last, last_values[None].astype(buffer.values.dtype), next_values)
    final_values = jnp.where(buffer.has_final_value, buffer.final_values, buffer.values)
    return jnp.where(buffer.truncated, final_values, next_values), mask
