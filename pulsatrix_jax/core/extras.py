"""Other packages: loading the optional ones, and calling any on its own terms."""

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType

import jax


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an `ImportError` that says which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if (error.name or "").partition(".")[0] != package:
            raise  # The package is there, and something that it needs is not.
        raise ModuleNotFoundError(
            f'{package} is not installed; run: pip install "pulsatrix-jax[{extra}]"', name=package
        ) from error


@contextlib.contextmanager
def default_promotion() -> Iterator[None]:
    """Other libraries rely on JAX's default promotion, even where our caller has made it strict."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
