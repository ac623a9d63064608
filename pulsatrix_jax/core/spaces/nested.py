"""Spaces made of other spaces."""

import abc
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from pulsatrix_jax.core.spaces.base import ArraySpace, Part, Space
from pulsatrix_jax.core.tuning.random import fast_split
from pulsatrix_jax.core.types import PyTree, Shape


class _Nested(Space):
    """Does each thing to all its children. `space[key]` is a child."""

    spaces: Any

    @abc.abstractmethod
    def _keys(self) -> Sequence[Any]:
        """The key of each child, in the order of a pytree's leaves."""

    @abc.abstractmethod
    def _collect(self, children: list[Any]) -> Any:
        """The container of one value for each child."""

    @abc.abstractmethod
    def _check_container(self, name: str, element: PyTree) -> None:
        """Raise `ValueError` unless `element` has one value for each child."""

    def __getitem__(self, key: Any) -> Space:
        return self.spaces[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.spaces)

    def __len__(self) -> int:
        return len(self.spaces)

    @property
    def parts(self) -> list[ArraySpace]:
        return [part for key in self._keys() for part in self[key].parts]

    def split(self, name: str, element: PyTree) -> list[Part]:
        self._check_container(name, element)
        return [
            x for key in self._keys() for x in self[key].split(f"{name}[{key!r}]", element[key])
        ]

    def join(self, arrays: Iterator[Any]) -> PyTree:
        return self._collect([self[key].join(arrays) for key in self._keys()])

    def with_parts(self, parts: Iterator[ArraySpace]) -> Space:
        return type(self)(self._collect([self[key].with_parts(parts) for key in self._keys()]))

    def sample(self, key: Array, batch_shape: Shape = ()) -> PyTree:
        keys = fast_split(key, len(parts := self.parts))
        return self.join(part.sample(k, batch_shape) for part, k in zip(parts, keys, strict=True))

    def contains(self, value: PyTree) -> Array:
        value = self.check_batch("value", value)
        return _all([part.contains(x) for _, part, x in self.split("value", value)])

    def check_actions(self, actions: PyTree, batch_shape: Shape) -> tuple[PyTree, ArrayLike]:
        checked = []
        for name, part, array in self.split("action", actions):
            try:
                checked.append(part.check_actions(array, batch_shape))
            except ValueError as error:
                raise ValueError(str(error).replace("action", name, 1)) from None
        return self.join(array for array, _ in checked), _all([valid for _, valid in checked])

    def project(self, action: PyTree) -> PyTree:
        return self.map(lambda _, part, array: part.project(array), action, "action")

    def _check_children(self) -> None:
        if not self.spaces or not all(isinstance(self[key], Space) for key in self._keys()):
            raise ValueError(f"spaces: expected one or more spaces, got {self.spaces!r:.200}")


class Dict(_Nested):
    """Plain dicts with an element of another space under each key.

    >>> from pulsatrix_jax import Box, Discrete
    >>> Dict({"goal": Discrete(4), "speed": Box(0.0, 1.0, (2,))}).zeros()["speed"].shape
    (2,)

    Args:
        spaces: The space under each key. The keys are strings.
    """

    def __post_init__(self) -> None:
        if not isinstance(self.spaces, Mapping) or not all(isinstance(k, str) for k in self.spaces):
            raise ValueError(f"spaces: expected a dict with string keys, got {self.spaces!r:.200}")
        object.__setattr__(self, "spaces", dict(sorted(self.spaces.items())))
        self._check_children()

    def __hash__(self) -> int:
        return hash(tuple(self.spaces.items()))

    def _keys(self) -> list[str]:
        return list(self.spaces)

    def _collect(self, children: list[Any]) -> dict[str, Any]:
        return dict(zip(self.spaces, children, strict=True))

    def _check_container(self, name: str, element: PyTree) -> None:
        if not isinstance(element, Mapping) or set(element) != set(self.spaces):
            got = list(element) if isinstance(element, Mapping) else type(element).__name__
            raise ValueError(
                f"{name}: expected a dict of {self._keys()}, as its Dict space has, got {got}"
            )


class Tuple(_Nested):
    """Plain tuples with an element of another space in each place.

    Args:
        spaces: The space of each place.
    """

    def __post_init__(self) -> None:
        if not isinstance(self.spaces, tuple | list):
            raise ValueError(f"spaces: expected a tuple of spaces, got {self.spaces!r:.200}")
        object.__setattr__(self, "spaces", tuple(self.spaces))
        self._check_children()

    def _keys(self) -> range:
        return range(len(self.spaces))

    def _collect(self, children: list[Any]) -> tuple[Any, ...]:
        return tuple(children)

    def _check_container(self, name: str, element: PyTree) -> None:
        if not isinstance(element, tuple | list) or len(element) != len(self):
            got = len(element) if isinstance(element, tuple | list) else type(element).__name__
            raise ValueError(
                f"{name}: expected a tuple of {len(self)}, as its Tuple space has, got {got}"
            )


def _all(flags: list[Any]) -> Any:
    return functools.reduce(operator.and_, flags)
