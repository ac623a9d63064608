"""Reductions over a last axis that is usually short, such as that of actions.

On a CPU, XLA's own reductions do not vectorise along a short axis, and need their input written to
memory first. Written out entry by entry, one does neither.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from pulsatrix_jax.core.tuning.fusion import materialize
from pulsatrix_jax.core.tuning.switches import on_cpu, workaround

MAX_WRITTEN_OUT = 8


@workaround(plain=lambda pair, whole, x: whole(x, -1))
def reduce_last(pair: Callable[..., Array], whole: Callable[..., Array], x: Array) -> Array:
    """`whole(x, -1)`, which combines the entries of the last axis by `pair`."""
    if not 0 < x.shape[-1] <= MAX_WRITTEN_OUT:
        return whole(x, -1)
    result = functools.reduce(pair, jnp.unstack(x, axis=-1))
    # On an accelerator, a kernel of its own would cost more than repeating the work.
    return materialize(result) if on_cpu() else result


@workaround(plain=lambda x: jnp.argmax(x, -1).astype(jnp.int32))
def argmax_last(x: Array) -> Array:
    """The int32 index of the first largest entry.

    It never compares `x` with its maximum: the compiler may compute `x` twice, and round otherwise.
    """
    if not 0 < x.shape[-1] <= MAX_WRITTEN_OUT:
        return jnp.argmax(x, -1).astype(jnp.int32)
    best, *rest = jnp.unstack(x, axis=-1)
    place = jnp.zeros(best.shape, jnp.int32)
    for index, entry in enumerate(rest, 1):
        best, place = jnp.maximum(best, entry), jnp.where(entry > best, index, place)
    return materialize(place) if on_cpu() else place


sum_last = functools.partial(reduce_last, jnp.add, jnp.sum)
max_last = functools.partial(reduce_last, jnp.maximum, jnp.max)
