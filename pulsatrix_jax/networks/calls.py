"""Checked calls of any Flax Linen network, with its randomness and statistics."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pulsatrix_jax.core import checks
from pulsatrix_jax.core.tuning.random import fast_split
from pulsatrix_jax.core.types import PyTree
from pulsatrix_jax.networks.encoder import Encoded
from pulsatrix_jax.networks.modes import Statistics, is_statistics, mode_arguments, with_changes


def init_network(network: nn.Module, key: Array, *inputs: PyTree) -> PyTree:
    """Initialise a network.

    Args:
        network: A Flax Linen module.
        key: A random key.
        *inputs: Examples, with leaves `[n, ...]`.

    Returns:
        Its variables: the "params", and any statistics, which `optimizer_step` knows from them.
    """
    if not isinstance(network, nn.Module):
        raise ValueError(f"network: expected a flax.linen.Module, got {network!r}")
    inputs = jax.tree.map(jnp.asarray, checks.as_arrays("inputs", inputs))
    rngs = _streams(key) | {"params": key}
    variables = network.init(rngs, *inputs, **mode_arguments(network, False))
    for path, leaf in jax.tree.leaves_with_path(variables):
        if not jnp.issubdtype(jnp.result_type(leaf), jnp.inexact):
            raise ValueError(
                f"{type(network).__name__}: expected variables that are floats, got "
                f"{jnp.result_type(leaf)} at {jax.tree_util.keystr(path)}"
            )
    return {
        name: x if name == "params" else Statistics(x, jnp.float32(0))
        for name, x in variables.items()
    }


def apply_network(
    network: nn.Module,
    params: PyTree,
    width: int,
    *inputs: PyTree,
    key: Array | None = None,
    train: bool = False,
) -> Array:
    """Call a network, and check its output.

    Args:
        network: A Flax Linen module.
        params: From `init_network`.
        width: The numbers that it must give for each row. If 1, the last axis may be missing.
        *inputs: With leaves `[n, ...]`.
        key: Feeds `make_rng` under any name. Without one, `has_rng("noise")` and
            `has_rng("dropout")` are false, and `make_rng` gives a fixed key.
        train: Passed on if the network has such an argument. If true, `jax.grad` also gives the
            change in its statistics, which `optimizer_step` averages over such calls.

    Returns:
        float32 `[n, width]`.
    """
    inputs = checks.as_arrays("inputs", inputs)
    statistics = {name: x for name, x in params.items() if is_statistics(x)}
    outputs, moved = network.apply(
        {**params, **{name: dict(lax.stop_gradient(x)) for name, x in statistics.items()}},
        *inputs,
        # Flax falls back on the stream "params" for any that it is not given.
        rngs={"params": jax.random.key(0)} if key is None else _streams(key),
        mutable=list(statistics),
        **mode_arguments(network, train),
    )
    rows, name = len(jax.tree.leaves(inputs)[0]), f"the output of {type(network).__name__}"
    if isinstance(outputs, tuple):
        raise ValueError(f"{name}: expected one array; call a recurrent module's own `apply`")
    outputs = checks.check_shape(name, outputs, (rows, width), *[(rows,)] * (width == 1))
    if train and statistics:
        # The count follows the outputs, so that under `vmap` it is summed as the changes are.
        call = 0 * jnp.isnan(outputs).sum(dtype=jnp.float32) - 1
        moved = {name: Statistics(x, statistics[name].calls + call) for name, x in moved.items()}
        decrease = lax.stop_gradient(jax.tree.map(jnp.subtract, statistics, moved))
        outputs = with_changes(outputs, statistics, decrease)
    return outputs.reshape(rows, width).astype(jnp.float32)


def computing_in(dtype: DTypeLike, network: nn.Module) -> nn.Module:
    """Set a network to an agent's `compute_dtype`.

    Args:
        dtype: "float32", which changes nothing, or "bfloat16".
        network: A module with a field `dtype`.

    Returns:
        A copy with that `dtype`.
    """
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    name = checks.match_name("compute_dtype", name, ("float32", "bfloat16"))
    if name == "float32":
        return network
    if isinstance(network, Encoded):
        network = network.clone(head=computing_in(name, network.head))
    if not hasattr(network, "dtype"):
        raise ValueError(f"compute_dtype: {type(network).__name__} needs a `dtype` field for it")
    return network.clone(dtype=jnp.dtype(name))


def _streams(key: Array) -> dict[str, Array]:
    return dict(zip(("params", "dropout", "noise"), fast_split(key, 3), strict=True))
