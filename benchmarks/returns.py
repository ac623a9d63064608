"""Return estimators beside rlax.

rlax takes one sequence and has no truncation flag. It is vmapped over the batch, and gets the
bootstrap of a truncated step folded into its reward, so that both sides give the same numbers.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import rlax

import pulsatrix_jax as pj
from benchmarks.timing import Row, Work

GAMMA, LAMBDA = 0.99, 0.95
Data = dict[str, Any]


def _data(steps: int, envs: int) -> Data:
    rng = np.random.default_rng(0)
    rewards, values, final, log_a, log_b = rng.normal(size=(5, steps, envs)).astype(np.float32)
    terminated, truncated = rng.random((2, steps, envs)) < 0.02
    data = {
        "rewards": rewards,
        "values": values,
        "next_values": np.where(truncated, final, np.roll(values, -1, 0)),
        "terminated": terminated,
        "truncated": truncated,
        "behavior_log_probs": 0.3 * log_a,
        "target_log_probs": 0.3 * log_b,
    }
    return jax.tree.map(jnp.asarray, data)


def _pick(d: Data, *names: str) -> Data:
    return {name: d[name] for name in ("rewards", "next_values", "terminated", "truncated", *names)}


def _folded(d: Data) -> tuple[Any, Any]:
    bootstrap = jnp.where(d["truncated"] & ~d["terminated"], d["next_values"], 0)
    return d["rewards"] + GAMMA * bootstrap, GAMMA * ~(d["terminated"] | d["truncated"])


def _over_batch(function: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
    return jax.vmap(functools.partial(function, **options), 1, 1)(*arrays)


def _ratio(d: Data) -> Any:
    return jnp.exp(d["target_log_probs"] - d["behavior_log_probs"])


def gae(d: Data) -> Any:
    return pj.gae(**_pick(d, "values"), gamma=GAMMA, gae_lambda=LAMBDA)


def rlax_gae(d: Data) -> Any:
    def one(rewards: Any, discounts: Any, values: Any) -> Any:
        return rlax.truncated_generalized_advantage_estimation(rewards, discounts, LAMBDA, values)

    advantages = _over_batch(
        one, *_folded(d), jnp.concatenate([d["values"], d["next_values"][-1:]])
    )
    return advantages, advantages + d["values"]


def vtrace(d: Data) -> Any:
    return pj.vtrace(**d, gamma=GAMMA)


def rlax_vtrace(d: Data) -> Any:
    out = _over_batch(
        rlax.vtrace_td_error_and_advantage, d["values"], d["next_values"], *_folded(d), _ratio(d)
    )
    return out.pg_advantage, out.errors + d["values"]


def floor(d: Data, names: tuple[str, ...], outputs: int) -> Any:
    """One elementwise pass that reads each input once and writes each output once."""
    total = sum(_pick(d, *names).values())
    return [total * (2 + i) for i in range(outputs)]


OFF_POLICY = ("values", "behavior_log_probs", "target_log_probs")
ESTIMATORS = {
    "GAE": (gae, rlax_gae, ("values",), 2),
    "V-trace": (vtrace, rlax_vtrace, OFF_POLICY, 2),
}


def _build(name: str, steps: int, envs: int) -> dict[str, Work]:
    ours, peer, names, outputs = ESTIMATORS[name]
    data = _pick(_data(steps, envs), *names)
    np.testing.assert_allclose(jax.jit(ours)(data), jax.jit(peer)(data), atol=1e-3, rtol=1e-4)
    functions = {"ours": ours, "rlax": peer, "floor": lambda d: floor(d, names, outputs)}
    return {
        label: Work(lambda _, d, function=function: (None, function(d)), inputs=data)
        for label, function in functions.items()
    }


def rows() -> Iterator[Row]:
    for name in ESTIMATORS:
        cases: list[tuple[int, int, Any]] = [(128, 4, "scan"), (128, 1024, "scan")]
        if name in ("GAE", "V-trace"):
            cases += [(129, 33, "scan"), (2048, 1, "scan"), (2048, 64, "scan"), (32, 65536, "scan")]
            cases += [(128, 4, "vmap"), (128, 64, "jit"), (128, 64, "eager")]
        for steps, envs, interface in cases:
            build = functools.partial(_build, name, steps, envs)
            yield Row(name, f"{steps} x {envs}", interface, build, seeds=16)
