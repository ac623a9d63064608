"""Keep the command's compiled programs for its next run."""

import contextlib
import glob
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

DEFAULTS = {
    "jax_compilation_cache_max_size": 2**30,
    "jax_persistent_cache_min_compile_time_secs": 0,
}
_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '([^']+)'")


@contextlib.contextmanager
def compilation_cache(folder: str) -> Iterator[None]:
    """Cache in `folder`, unless the user has chosen one. Any setting of theirs is kept."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", folder)
        for name, value in DEFAULTS.items():
            if name.upper() not in os.environ:
                jax.config.update(name, value)
    cache = Path(jax.config.jax_compilation_cache_dir)  # type: ignore[attr-defined]
    show = warnings.showwarning

    def heal(message: Any, *details: Any, **more: Any) -> None:
        # A kill can leave half an entry, which JAX warns of for ever and never replaces. The
        # warning names only the function, so all its entries go, and JAX stores this one anew.
        if not (found := _UNREADABLE.match(str(message))):
            return show(message, *details, **more)
        for entry in cache.glob(f"{glob.escape(found[1])}-*"):
            with contextlib.suppress(OSError):
                entry.unlink()

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _UNREADABLE.pattern)
        warnings.showwarning = heal
        yield
