"""The cache: one directory for each recipe, which counts only once it is marked complete."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from sandbox.process import locked, say


def root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tandem"
    return Path(os.environ.get("TANDEM_CACHE") or default).resolve()


def entry(name: str, recipe: Sequence[str]) -> Path:
    """A changed recipe gets a new directory, so checkouts of different ages share the cache."""
    digest = hashlib.sha256("\n".join(recipe).encode()).hexdigest()
    return root() / f"{name}-{digest[:8]}"


def ensure(name: str, recipe: Sequence[str], what: str, build: Callable[[Path], None]) -> Path:
    # Built in place, not renamed into place: conda and Python environments hold their own path.
    path = entry(name, recipe)
    complete = path / ".complete"
    if complete.exists():
        return path
    os.umask(0o022)  # pods read the cache as other users
    with locked(root() / "locks" / path.name, waiting=f"Waiting for another run to install {what}"):
        if not complete.exists():
            say(f"Installing {what} into {path}")
            started = time.monotonic()
            shutil.rmtree(path, ignore_errors=True)
            path.mkdir(parents=True)
            build(path)
            complete.touch()
            say(f"Installed {what} in {time.monotonic() - started:.0f} s")
    return path
