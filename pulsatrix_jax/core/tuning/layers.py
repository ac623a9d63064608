"""The parts of networks that XLA's CPU backend is slow at, or hangs in."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pulsatrix_jax.core.tuning.switches import workaround


def _convolved_patches(images: Array, kernel: int, stride: int) -> Array:
    layout = "NHWC", "HWIO", "NHWC"
    x = lax.conv_general_dilated_patches(
        images, (kernel, kernel), (stride, stride), "VALID", dimension_numbers=layout
    )
    return x.reshape(*x.shape[:3], -1, kernel**2).swapaxes(3, 4).reshape(x.shape)


@workaround(plain=_convolved_patches)
def patches(images: Array, kernel: int, stride: int) -> Array:
    """Each window of `[n, height, width, channels]` on the last axis: by row, column, channel.

    A convolution is then a matrix product. On a CPU, the gradient of a true one inside a scan is
    several times slower.
    """
    _, height, width, _ = images.shape
    # Columns, then rows: 2 * kernel slices in place of kernel ** 2.
    columns = [images[:, :, j : width - kernel + j + 1 : stride] for j in range(kernel)]
    x = jnp.concatenate(columns, -1)
    return jnp.concatenate([x[:, i : height - kernel + i + 1 : stride] for i in range(kernel)], -1)


def orthonormal(matrices: Array) -> Array:
    """Orthonormalise the columns of each of `[n, height, width]`, by Gram-Schmidt's signs.

    On a CPU they take turns, since a batched QR can deadlock jax 0.10.
    """

    def by_qr(matrix: Array) -> Array:
        q, r = jnp.linalg.qr(matrix)
        return jnp.where(jnp.diagonal(r, 0, -2, -1)[..., None, :] < 0, -q, q)

    def in_turn(matrices: Array) -> Array:
        return lax.map(jax.custom_batching.sequential_vmap(by_qr), matrices)

    return lax.platform_dependent(matrices, cpu=in_turn, default=by_qr)
