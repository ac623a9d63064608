"""A check that an environment keeps the promises on which the rest of the library relies."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pulsatrix_jax.core.keys import key_from_seed
from pulsatrix_jax.core.transition import Transition
from pulsatrix_jax.core.tuning.random import fast_split
from pulsatrix_jax.core.types import PyTree
from pulsatrix_jax.envs.base import Environment, check_fields
from pulsatrix_jax.envs.rollout import rollout
from pulsatrix_jax.envs.vector import VectorEnv
from pulsatrix_jax.envs.wrappers import Wrapper

NUM_ENVS = 16


def check_env(env: Environment, num_steps: int = 1000, seed: int = 0) -> None:
    """Play at random, and raise a `ValueError` that says what to fix if anything is amiss.

    Args:
        env: The environment.
        num_steps: The steps of each of 16 instances.
        seed: The seed of the play.
    """
    check_fields(env)
    _check_field_types(env)

    # Each call traces the environment afresh, which is when Python's side effects happen.
    with _explain_tracing(env):
        first, again = (_play(env, key_from_seed(seed), num_steps) for _ in range(2))
        if env.can_render:
            jax.eval_shape(lambda key: env.render(env.reset(key)[0]), key_from_seed(seed))
    steps, masks = first
    _check_steps(env, steps, masks)
    if not jax.tree.all(jax.tree.map(np.array_equal, first, again)):
        raise _fault(
            env,
            "one key gave two different runs; draw all randomness from the key with jax.random, "
            "and keep all state in the physics",
        )


def _fault(env: Environment, problem: str) -> ValueError:
    return ValueError(f"{type(env).__name__}: {problem}")


def _check_field_types(env: Environment) -> None:
    for field in dataclasses.fields(env):
        value = getattr(env, field.name)
        if not field.metadata.get("pytree_node", True):
            try:
                hash(value)
            except TypeError:
                raise _fault(
                    env, f"the static field {field.name} cannot be hashed; use a tuple, or a leaf"
                ) from None
        elif not all(
            isinstance(leaf, int | float | np.ndarray | np.generic | jax.Array)
            for leaf in jax.tree.leaves(value)
        ):
            raise _fault(
                env,
                f"the field {field.name} is not a number or array; "
                "declare it with flax.struct.field(pytree_node=False)",
            )


@contextlib.contextmanager
def _explain_tracing(env: Environment) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JAXTypeError, TypeError) as error:
        if not isinstance(error, jax.errors.JAXTypeError) and "concrete" not in str(error):
            raise
        raise _fault(
            env,
            "a traced value is used as a Python one. Use jnp.where for `if`, jnp for numpy and "
            "math, and struct.field(pytree_node=False) for fields that fix a shape",
        ) from error


def _play(env: Environment, key: Array, num_steps: int) -> tuple[Transition, Any]:
    def run(envs: VectorEnv) -> Any:
        def policy(key: Array, observations: PyTree) -> Any:
            mask = envs.valid_actions_mask(observations)
            if mask is None:
                return envs.action_space.sample(key, (NUM_ENVS,)), None
            if (
                mask.dtype != bool
                or mask.shape != (NUM_ENVS, env.action_dim)
                or not env.is_discrete
            ):
                raise _fault(
                    env,
                    f"valid_actions_mask gave {mask.dtype}{list(mask.shape[1:])}; "
                    "give one bool for each discrete action",
                )
            return jax.random.categorical(key, jnp.where(mask, 0.0, -jnp.inf)), mask

        reset_key, rollout_key = fast_split(key)
        return rollout(rollout_key, envs, envs.reset(reset_key)[0], policy, num_steps)[1:]

    return jax.device_get(jax.jit(run)(VectorEnv(env, NUM_ENVS)))


def _check_steps(env: Environment, steps: Transition, masks: Any) -> None:
    if masks is not None and not masks.any(-1).all():
        where = _first(steps.observation, ~masks.any(-1))
        raise _fault(env, f"no action is allowed at {where}; allow one, or terminate before it")
    split = functools.partial(env.observation_space.split, "observation")
    for name, space, values in split(steps.observation) + split(steps.next_observation):
        inside = np.asarray(space.contains(values))
        if not inside.all():
            raise _fault(
                env,
                f"the {name} {values[~inside][0]} is outside observation_space; fix "
                "the dynamics or widen the space, which includes an episode's last observation",
            )
    if not np.isfinite(steps.reward).all():
        where = _first(steps.observation, ~np.isfinite(steps.reward))
        raise _fault(env, f"dynamics gave a reward that is not finite at {where}")
    # One episode may end at the limit by chance; many do not. An adapter's own limit is not the
    # user's to mend, and some packages set it to where the task ends.
    at_limit = steps.terminated[steps.truncated]
    if _has_max_steps(env) and len(at_limit) >= NUM_ENVS // 2 and at_limit.all():
        raise _fault(
            env,
            "all episodes that reach max_steps terminate there. A time limit is no termination: "
            "leave it to max_steps, or set max_steps=None if the task truly ends there",
        )


def _first(observations: PyTree, chosen: np.ndarray) -> PyTree:
    return jax.tree.map(lambda x: x[chosen][0], observations)


def _has_max_steps(env: Environment) -> bool:
    return env.max_steps is not None or (isinstance(env, Wrapper) and _has_max_steps(env.env))
