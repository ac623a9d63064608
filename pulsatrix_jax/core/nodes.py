"""Pytree dataclasses whose class is part of their structure."""

import dataclasses
from typing import Any, Self

import jax
from flax import serialization, struct
from jax.tree_util import GetAttrKey


class Polymorphic(struct.PyTreeNode):
    """A `flax.struct.PyTreeNode` for a family whose members differ in their methods.

    JAX takes two dataclasses with as many leaves to have equal structures, so now and then `jit`
    runs one's program for the other. It does tell apart classes that have flatten functions.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        dataclasses.dataclass(frozen=True, **options)(cls)
        fields = dataclasses.fields(cls)
        data = [field.name for field in fields if field.metadata.get("pytree_node", True)]
        static = [field.name for field in fields if field.name not in data]
        names, keys = static + data, [GetAttrKey(name) for name in data]

        def flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
            return [getattr(node, n) for n in data], tuple([getattr(node, n) for n in static])

        def flatten_with_keys(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
            children, settings = flatten(node)
            return list(zip(keys, children, strict=True)), settings

        def unflatten(settings: tuple[Any, ...], children: Any) -> Any:
            return cls(**dict(zip(names, (*settings, *children), strict=True)))

        def as_dict(node: Any) -> dict[str, Any]:
            return {name: getattr(node, name) for name in data}

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
        serialization.register_serialization_state(
            cls,
            lambda node: serialization.to_state_dict(as_dict(node)),
            lambda node, state: node.replace(**serialization.from_state_dict(as_dict(node), state)),
        )

    def replace(self, **changes: Any) -> Self:
        """Return a copy with these fields changed."""
        return dataclasses.replace(self, **changes)
