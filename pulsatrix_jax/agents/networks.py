"""The default networks, as Flax Linen modules. Each takes observations with one batch axis."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pulsatrix_jax.core import checks
from pulsatrix_jax.core.keys import fast_key
from pulsatrix_jax.core.types import PyTree, Shape


def orthogonal_matrices(key: Array, shapes: Sequence[Shape]) -> list[Array]:
    """Draw a matrix of each shape, with orthonormal rows or columns, whichever are fewer.

    All are padded to one shape, so that one draw and one QR are compiled. They take turns, since
    a batched QR can deadlock jax 0.10's CPU.
    """
    heights, widths = np.array([sorted(shape, reverse=True) for shape in shapes]).T
    normal = jax.random.normal(fast_key(key), (len(shapes), max(heights), max(widths)), jnp.float32)
    normal = jnp.where(np.arange(max(heights))[None, :, None] < heights[:, None, None], normal, 0)

    def orthonormal(matrix: Array) -> Array:
        q, r = jnp.linalg.qr(matrix)
        return jnp.where(jnp.diagonal(r, 0, -2, -1)[..., None, :] < 0, -q, q)

    def in_turn(matrices: Array) -> Array:
        return lax.map(jax.custom_batching.sequential_vmap(orthonormal), matrices)

    padded = lax.platform_dependent(normal, cpu=in_turn, default=orthonormal)
    tall = [matrix[:h, :w] for matrix, h, w in zip(padded, heights, widths, strict=True)]
    return [x if x.shape == shape else x.T for x, shape in zip(tall, shapes, strict=True)]


def orthogonal_initializers(
    module: nn.Module, shapes: Sequence[Shape], output_gain: float
) -> list[Callable[..., Array]]:
    """Initialisers for a module's kernels: a gain of root 2, and `output_gain` for the last."""
    # Flax traces them on every call, if only to check shapes.
    if not (module.has_rng("params") and module.is_mutable_collection("params")):
        return [nn.initializers.zeros] * len(shapes)
    gains = [math.sqrt(2)] * (len(shapes) - 1) + [output_gain]
    matrices = orthogonal_matrices(module.make_rng("params"), shapes)
    return [nn.initializers.constant(g * x) for g, x in zip(gains, matrices, strict=True)]


def orthogonal(gain: float) -> Callable[..., Array]:
    """An orthogonal initialiser for one kernel, which is safe to vmap."""

    def initialize(key: Array, shape: Shape, dtype: Any = jnp.float32) -> Array:
        (matrix,) = orthogonal_matrices(key, [(math.prod(shape[:-1]), shape[-1])])
        return (gain * matrix).reshape(shape).astype(dtype)

    return initialize


class MLP(nn.Module):
    """Dense layers on its inputs, flattened and joined. `output_gain` scales the last at first.

    The hidden layers compute in `dtype`. The parameters and the last layer are float32.
    """

    outputs: int
    hidden_sizes: tuple[int, ...] = (64, 64)
    activation: Callable[[Array], Array] = jnp.tanh
    output_gain: float = 1.0
    layer_norm: bool = False
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, *inputs: Array) -> Array:
        x = jnp.concatenate([x.reshape(len(x), -1).astype(self.dtype) for x in inputs], 1)
        shapes = list(itertools.pairwise((x.shape[1], *self.hidden_sizes, self.outputs)))
        *hidden, last = orthogonal_initializers(self, shapes, self.output_gain)
        for size, initializer in zip(self.hidden_sizes, hidden, strict=True):
            x = nn.Dense(size, dtype=self.dtype, kernel_init=initializer)(x)
            x = self.activation(nn.LayerNorm(dtype=self.dtype)(x) if self.layer_norm else x)
        return nn.Dense(self.outputs, kernel_init=last)(x)


def computing_in(dtype: str, network: nn.Module) -> nn.Module:
    """Set a network's `dtype` field to an agent's `compute_dtype`, unless that is float32."""
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    name = checks.match_name("compute_dtype", name, ("float32", "bfloat16"))
    if name == "float32":
        return network
    if not hasattr(network, "dtype"):
        raise ValueError(f"compute_dtype: {type(network).__name__} needs a `dtype` field for it")
    return network.clone(dtype=jnp.dtype(name))


def apply_network(network: nn.Module, params: PyTree, width: int, *inputs: Array) -> Array:
    """Apply a network, which may be a user's, and check that it gives `[rows, width]`."""
    rows, name = len(inputs[0]), f"the output of {type(network).__name__}"
    allowed = [(rows, width), (rows,)] if width == 1 else [(rows, width)]
    outputs = network.apply(params, *checks.as_arrays("inputs", inputs))
    outputs = checks.check_shape(name, outputs, *allowed)
    return outputs.reshape(rows, width).astype(jnp.float32)


def init_network(network: nn.Module, key: Array, *inputs: Array) -> PyTree:
    """Return a network's variables, which must all be parameters."""
    if not isinstance(network, nn.Module):
        raise ValueError(f"network: expected a flax.linen.Module, got {network!r}")
    variables = network.init(key, *inputs)
    if set(variables) != {"params"}:
        raise ValueError(
            f"{type(network).__name__}: expected only params, got {sorted(variables)}; "
            "gradient descent would corrupt other state, such as BatchNorm's"
        )
    return variables
