"""Packages from conda-forge and the distribution, unpacked into a directory without root."""

import asyncio
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from sandbox.install import cache
from sandbox.process import SandboxError, UnavailableError, run


def conda(prefix: Path, specs: Sequence[str]) -> None:
    import rattler  # slow to load, and needed once

    async def install() -> None:
        downloads = cache.root() / "downloads"
        records = await rattler.solve(
            ["conda-forge"],
            specs,
            gateway=rattler.Gateway(cache_dir=downloads / "repodata"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, cache_dir=downloads / "conda", show_progress=False)

    try:
        asyncio.run(install())
    except Exception as error:  # rattler's errors share no base class
        raise SandboxError(f"cannot install {', '.join(specs)} from conda-forge: {error}") from error


def debian(prefix: Path, names: Sequence[str]) -> None:
    """Unpack packages, and those of their dependencies that the host lacks. No service is installed."""
    if not shutil.which("apt-get"):
        raise UnavailableError(f"apt is needed to fetch {', '.join(names)}")
    with tempfile.TemporaryDirectory() as scratch:
        # Lists of our own: the host's may be missing or stale, and only root can refresh them.
        for directory in ("lists", "archives"):
            Path(scratch, directory, "partial").mkdir(parents=True)
        settings = (f"Dir::State::Lists={scratch}/lists", f"Dir::Cache={scratch}", "Debug::NoLocking=1")
        apt = ["apt-get", "-qy", *(f"-o{setting}" for setting in settings)]
        run(*apt, "update")
        run(*apt, "install", "--download-only", "--reinstall", "--no-install-recommends", *names)
        for package in Path(scratch, "archives").glob("*.deb"):
            run("dpkg-deb", "--extract", package, prefix)
