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


sum_last = functools.partial(reduce_last, jnp.add, jnp.sum)
max_last = functools.partial(reduce_last, jnp.maximum, jnp.max)
