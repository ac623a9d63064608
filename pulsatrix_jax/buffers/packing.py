"""How items lie in memory: small leaves share one row of 32-bit words.

One row costs one scatter to write and one gather to read, however many leaves it holds. Large
leaves get arrays of their own, so that images take no more bytes than they have.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pulsatrix_jax.buffers.fields import Field

MAX_PACKED_WORDS = 64


def pack(fields: Sequence[Field], values: Sequence[Array]) -> tuple[Array, ...]:
    """Turn leaves with any leading axes into the stored arrays, with the shared row last."""
    alone, words = [], []
    for field, value in zip(fields, values, strict=True):
        bits = _to_bits(value)
        if _shares_row(field):
            leading = value.shape[: value.ndim - len(field.shape)]
            words.append(bits.astype(jnp.uint32).reshape(*leading, field.size))
        else:
            alone.append(bits)
    return (*alone, jnp.concatenate(words, -1)) if words else tuple(alone)


def unpack(fields: Sequence[Field], arrays: Sequence[Array]) -> list[Array]:
    """Undo `pack`."""
    values, alone, offset = [], iter(arrays), 0
    for field in fields:
        if _shares_row(field):
            bits = arrays[-1][..., offset : offset + field.size]
            bits = bits.reshape((*bits.shape[:-1], *field.shape))
            offset += field.size
        else:
            bits = next(alone)
        values.append(_from_bits(bits, field.dtype))
    return values


def _has_bits(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)


def _shares_row(field: Field) -> bool:
    if field.dtype != bool and not (_has_bits(field.dtype) and field.dtype.itemsize <= 4):
        return False
    # In the row, an 8- or 16-bit value is padded to 32 bits, so arrays of them stay out of it.
    return field.size <= (MAX_PACKED_WORDS if field.dtype.itemsize == 4 else 1)


def _unsigned(dtype: DTypeLike) -> jnp.dtype:
    return jnp.dtype(f"uint{jax.dtypes.itemsize_bits(dtype)}")


def _to_bits(value: Array) -> Array:
    # Large leaves are stored as unsigned integers too: on CPU, a bfloat16 scatter copies its array.
    value = lax.stop_gradient(value)
    return (
        lax.bitcast_convert_type(value, _unsigned(value.dtype)) if _has_bits(value.dtype) else value
    )


def _from_bits(bits: Array, dtype: DTypeLike) -> Array:
    if _has_bits(dtype):
        return lax.bitcast_convert_type(bits.astype(_unsigned(dtype)), dtype)
    return bits.astype(bool) if dtype == jnp.bool_ else bits
