"""What the adapters share: finding a name in a package, and holding its environment object."""

from collections.abc import Hashable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from pulsatrix_jax.core import checks
from pulsatrix_jax.core.spaces import Box, Dict, Space, Tuple
from pulsatrix_jax.core.types import PyTree


class Identified:
    """An object whose name and options do not settle what it is, as in a registry that changes."""

    identity: Hashable


class Source:
    """Another library's environment object, as a static field.

    Those objects compare by identity, so each new one would be traced again. Two that were built
    from the same name and options are equal here, and print alike in every process.
    """

    env: Any
    name: str
    options: tuple[tuple[str, Any], ...]
    _by_name: bool

    # Not an __init__, whose arguments the command's parser would try to turn into flags.
    @classmethod
    def of(
        cls, env: Any, name: str | None = None, options: Mapping[str, Any] | None = None
    ) -> Self:
        """Hold `env`, which was built from this name and these options if they are given."""
        source = cls()
        source.env, source.options = env, tuple(sorted((options or {}).items()))
        source.name = name or f"{type(env).__module__}.{type(env).__qualname__}"
        source._by_name = name is not None and _is_hashable(source.options)
        return source

    @property
    def _identity(self) -> Any:
        own = self.env.identity if isinstance(self.env, Identified) else None
        return (type(self.env), self.name, self.options, own) if self._by_name else id(self.env)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Source) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def settings(self) -> dict[str, Any]:
        """What a run records: the name and options, or for an object, the data that it holds."""
        if self._by_name or self.options:
            return {"name": self.name, "options": dict(self.options)}
        held = sorted(getattr(self.env, "__dict__", {}).items())
        kinds = int | float | str | jax.Array | np.ndarray | np.generic
        data = {key: x for key, x in held if isinstance(x, kinds) and checks.is_concrete(x)}
        return {"name": self.name, "attributes": data}

    def __repr__(self) -> str:
        options = self.options if self._by_name or self.options else _plain_attributes(self.env)
        return f"{self.name}({', '.join(f'{key}={value!r}' for key, value in options)})"


def _plain_attributes(env: Any) -> list[tuple[str, Any]]:
    """The numbers, texts and small arrays of an object, which tell it from others of its class."""
    return [
        (key, np.asarray(value).tolist())
        for key, value in sorted(getattr(env, "__dict__", {}).items())
        if isinstance(value, int | float | str)
        or (
            isinstance(value, jax.Array | np.ndarray)
            and checks.is_concrete(value)
            and value.size <= 16
        )
    ]


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def space_like(source: Source, observation: Any) -> Space:
    """An unbounded space for an observation like this one: uint8 for pixels, else float32."""
    if isinstance(observation, Mapping):
        return Dict({key: space_like(source, part) for key, part in observation.items()})
    if isinstance(observation, tuple | list):
        return Tuple(tuple(space_like(source, part) for part in observation))
    if not hasattr(observation, "shape"):
        raise ValueError(
            f"{source.name}: expected observations of arrays, dicts and tuples, "
            f"got a {type(observation).__name__}"
        )
    if observation.dtype == jnp.uint8:
        return Box(0, 255, observation.shape, jnp.uint8)
    return Box(-jnp.inf, jnp.inf, observation.shape)


def conform(space: Space, observation: Any) -> PyTree:
    """Another library's observation in the structure, shapes and dtypes of our space for it."""
    return space.map(lambda _, part, x: jnp.asarray(x, part.dtype).reshape(part.shape), observation)


def scalars(values: Mapping[Any, Any]) -> dict[str, Any]:
    """The entries of another library's `info` or `metrics` that are single numbers."""
    kinds = int | float | jax.Array | np.ndarray | np.number | np.bool_ | jax.ShapeDtypeStruct
    return {
        name: x
        for name, x in values.items()
        if isinstance(name, str) and isinstance(x, kinds) and not np.shape(x) and _is_real(x)
    }


def _is_real(value: Any) -> bool:
    dtype = getattr(value, "dtype", np.float32)
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))
