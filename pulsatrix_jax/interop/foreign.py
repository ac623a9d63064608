"""What the adapters share: finding a name in a package, and holding its environment object."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from pulsatrix_jax.core import checks
from pulsatrix_jax.core.spaces import Box


def find_name(kind: str, name: str, choices: Iterable[str]) -> str:
    """`checks.match_name` for long lists: the error offers the closest choices, if any are."""
    known, wanted = {checks.simplify_name(c): c for c in choices}, checks.simplify_name(name)
    if wanted in known:
        return known[wanted]
    longer = [choice for choice in known if wanted and wanted in choice]
    close = list(dict.fromkeys(longer + difflib.get_close_matches(wanted, known)))[:4]
    if close:
        raise ValueError(
            f"unknown {kind} {name!r}; did you mean {' or '.join(known[c] for c in close)}?"
        )
    raise ValueError(f"unknown {kind} {name!r}; choose from {', '.join(known.values())}")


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
        return (type(self.env), self.name, self.options) if self._by_name else id(self.env)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Source) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def held_data(self) -> list[Any]:
        """The numbers and arrays that tell the object from others, beyond what `repr` shows."""
        if self._by_name or self.options:
            return []
        attributes = sorted(getattr(self.env, "__dict__", {}).items())
        kinds = jax.Array | np.ndarray | np.generic
        return [x for _, x in attributes if isinstance(x, kinds) and checks.is_concrete(x)]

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


@contextlib.contextmanager
def default_promotion() -> Iterator[None]:
    """Other libraries rely on JAX's default promotion, even where our caller has made it strict."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def space_like(source: Source, observation: Any) -> Box:
    """An unbounded space for an observation like this one: uint8 for pixels, else float32."""
    if not hasattr(observation, "shape"):
        raise ValueError(
            f"{source.name}: expected each observation to be one array, "
            f"got a {type(observation).__name__}"
        )
    if observation.dtype == jnp.uint8:
        return Box(0, 255, observation.shape, jnp.uint8)
    return Box(-jnp.inf, jnp.inf, observation.shape)
