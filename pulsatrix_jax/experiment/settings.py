"""An agent's settings as JSON: to record and to compare."""

import dataclasses
import inspect
import math
import re
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from pulsatrix_jax.experiment.fingerprints import fingerprint

MAX_DIFFERENCES_SHOWN = 8


def describe_settings(value: Any, saved: Any = None) -> Any:
    """An agent, or a part of one, as strict JSON that is the same in every process.

    A field that `saved` lacks is left out while it has its default, since it was added later.
    So is the fingerprint of a function or object that `saved` knows by its name alone.
    """
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        settings = {"class": class_name(type(value))}
        for field in setting_fields(value):
            earlier: Any = saved.get(field.name) if isinstance(saved, dict) else None
            described = describe_settings(getattr(value, field.name), earlier)
            is_new = isinstance(saved, dict) and field.name not in saved
            if not (is_new and described == describe_settings(field.default)):
                settings[field.name] = described
        return settings
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, tuple | list):
        earlier = dict(enumerate(saved)) if isinstance(saved, list) else {}
        return [describe_settings(item, earlier.get(i)) for i, item in enumerate(value)]
    if isinstance(value, set | frozenset):
        return sorted(map(describe_settings, value), key=str)
    if isinstance(value, Mapping):
        earlier = saved if isinstance(saved, dict) else {}
        return {str(k): describe_settings(item, earlier.get(str(k))) for k, item in value.items()}
    if isinstance(value, int | str | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if inspect.isfunction(value) and "<" in value.__qualname__:
        name = _describe_local_function(value)
    else:
        name = getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", repr(value))
    digest = fingerprint(value)
    return name if not digest or saved == name else f"{name} #{digest}"


def _describe_local_function(function: Any, depth: int = 3) -> str:
    """A lambda's or closure's name says little: add the names and numbers that it uses."""
    code = function.__code__
    parts = [*code.co_names, *(x for x in code.co_consts if isinstance(x, int | float))]
    closed_over = inspect.getclosurevars(function).nonlocals.values()
    for value in jax.tree.leaves((*closed_over, function.__defaults__)):
        if inspect.isfunction(value) and depth:
            parts.append(_describe_local_function(value, depth - 1))
        elif isinstance(value, int | float | str):
            parts.append(value)
    return f"{function.__name__}({', '.join(map(str, parts))})"


def class_name(kind: type) -> str:
    """A copy of one of our files gives a class of the same name, which must not pass for ours."""
    is_ours = kind.__module__.partition(".")[0] == "pulsatrix_jax"
    return kind.__name__ if is_ours else f"external {kind.__name__}"


def describe_differences(saved: dict[str, Any], now: dict[str, Any]) -> str:
    """A line for each value that differs, or the empty string."""
    saved, now = flatten_settings(saved), flatten_settings(now)

    def show(side: dict[str, Any], name: str) -> str:
        text = str(side.get(name, "nothing"))
        return text if len(text) <= 80 else f"{text[:60]}...{text[-17:]}"

    lines = [
        f"\n  {name}: saved {show(saved, name)}, now {show(now, name)}"
        for name in saved | now
        if saved.get(name, ...) != now.get(name, ...)
    ]
    more = len(lines) - MAX_DIFFERENCES_SHOWN
    return "".join(lines[:MAX_DIFFERENCES_SHOWN]) + (f"\n  and {more} more" if more > 0 else "")


def setting_fields(node: Any) -> list[dataclasses.Field[Any]]:
    """The fields of a dataclass, or of an instance, that its maker chooses."""
    is_module = issubclass(node if isinstance(node, type) else type(node), nn.Module)
    skipped = ("parent", "name") if is_module else ()
    return [f for f in dataclasses.fields(node) if f.init and f.name not in skipped]


def flatten_settings(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings as one level, with dotted names."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        is_nested = isinstance(value, dict)
        flat |= flatten_settings(value, f"{prefix}{name}.") if is_nested else {prefix + name: value}
    return flat
