"""Files that a failure or a second program cannot damage, and that state their format."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

SCRATCH_PREFIX = ".pulsatrix-"
LOCK = f"{SCRATCH_PREFIX}lock"


def local_path(name: str, path: Any) -> Path:
    """Read a path as a user gives it. A URL is refused, also once `Path` has merged its slashes."""
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"{name}: expected a folder's path first, got {type(path).__name__}")
    if re.match(r"\w\w+:/", Path(path).as_posix()):
        raise ValueError(f"{name}: expected a local or mounted folder, got {str(path)!r}")
    return Path(path).expanduser()


def write_atomically(path: Path, contents: bytes) -> None:
    """Leave `path` with all of its old contents or all of the new, whatever happens."""
    unfinished = path.with_name(f"{SCRATCH_PREFIX}new-{path.name}")
    try:
        with open(unfinished, "wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        os.replace(unfinished, path)
        sync(path.parent)
    finally:
        unfinished.unlink(missing_ok=True)


def sync(*paths: Path) -> None:
    """Wait until these files, and the names in these folders, would outlast a loss of power."""
    for path in paths:
        if os.name == "posix" or path.is_file():  # Windows cannot open a folder.
            descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


@contextlib.contextmanager
def claim_folder(path: Path) -> Iterator[None]:
    """Make the folder, and keep other programs out."""
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"{str(path)!r} is a file; choose a folder")
    new = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    sync(*(folder.parent for folder in new))
    try:
        held = filelock.FileLock(path / LOCK).acquire(timeout=0)
    except filelock.Timeout:
        # Where a file system has no `flock`, the file itself is the lock, and outlives a kill.
        raise BlockingIOError(
            f"{str(path)!r} is in use by another run or save; if none is alive, on any host, "
            f"delete {str(path / LOCK)!r}"
        ) from None
    with held:
        try:
            yield
        finally:
            with contextlib.suppress(PermissionError):  # Windows keeps an open file.
                (path / LOCK).unlink(missing_ok=True)


def read_versioned(path: Path, kind: str, version: int, fields: dict[str, Any]) -> dict[str, Any]:
    """Read a JSON file of this format, up to this version, that has fields of these types."""
    try:
        contents = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{str(path)!r} is damaged, or is not from a {kind}: {error}") from None
    if isinstance(contents, dict) and contents.get("format") == kind:
        if isinstance(found := contents.get("version"), int) and found > version:
            raise ValueError(
                f"{str(path)!r} has format version {found}, and this release reads up to "
                f"{version}; upgrade pulsatrix-jax"
            )
        wrong = [name for name, t in fields.items() if not isinstance(contents.get(name, ...), t)]
        if found not in range(1, version + 1):
            wrong.append("version")
        if wrong:
            raise ValueError(f"{str(path)!r} is damaged: {wrong[0]} is missing or of another type")
        return contents
    raise ValueError(f"{str(path)!r} is damaged, or is not from a {kind}")
