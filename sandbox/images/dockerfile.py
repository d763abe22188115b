"""Builds the real Dockerfile with buildah. No registry is needed: the base image is assembled here."""

import re
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

from sandbox import images
from sandbox.cluster.local import NAMESPACES
from sandbox.install import cache, programs
from sandbox.process import CHECKOUT, run
from tandem import __version__

REFERENCE = f"{images.TANDEM_REPOSITORY}:{__version__}"

_BASE = "localhost/python:3.11"
# What a manylinux wheel may take for granted.
_LIBRARIES = (
    "dl.so.2",
    "m.so.6",
    "pthread.so.0",
    "rt.so.1",
    "util.so.1",
    "gcc_s.so.1",
    "stdc++.so.6",
    "z.so.1",
)
# Python is not under /usr, which the node replaces with the host's in every container.
_BASE_DOCKERFILE = """
FROM scratch
COPY root /
COPY --from=python / /opt/python
ENV PATH=/opt/python/bin:/opt/gcc/bin:/bin
"""
_PIP_SETTINGS = "[global]\nno-index = true\nfind-links = /wheels\n"
# buildah keeps state under these two, whatever its flags say.
_PRIVATELY = 'mount -t tmpfs tmpfs /run && mount -t tmpfs tmpfs /var/lib && exec "$@"'


def build(archive: Path) -> None:
    """Write the image as an OCI archive."""
    wheels, scratch = _wheels(), Path(tempfile.mkdtemp())
    try:
        context = _base_context(scratch / "base")
        _buildah(scratch, "build", f"--build-context=python={programs.python()}", "-t", _BASE, context)
        volumes = (f"--volume={wheels}:/wheels:ro", f"--volume={programs.gcc()}:/opt/gcc:ro")
        given = (f"--build-arg=BASE={_BASE}", *volumes)
        _buildah(scratch, "build", *given, "-t", f"oci-archive:{archive}:{REFERENCE}", CHECKOUT)
    finally:
        run("bash", NAMESPACES, "as-root", "rm", "-rf", scratch)


def _buildah(scratch: Path, verb: str, *arguments: str | Path) -> None:
    program = programs.buildah()
    storage = (f"--root={scratch}/storage", f"--runroot={scratch}/run", "--storage-driver=vfs")
    policy = f"--signature-policy={program.parents[1]}/etc/containers/policy.json"
    run(
        *("bash", NAMESPACES, "as-root", "unshare", "--mount", "--net", "sh", "-c", _PRIVATELY, "-"),
        *(program, *storage, verb, policy, "--isolation=chroot", "--pull=never", *arguments),
        env={"TMPDIR": str(scratch), "CONTAINERS_HELPER_BINARY_DIR": str(programs.netavark())},
    )


def _base_context(context: Path) -> Path:
    """A shell and the C libraries from the host."""
    folder = Path("/lib", sysconfig.get_config_var("MULTIARCH"))
    files = ["/bin/sh", *re.findall(r"(/\S+) \(0x", run("ldd", "/bin/sh"))]
    root = context / "root"
    for file in (*files, *(str(folder / f"lib{name}") for name in _LIBRARIES)):
        copy = root / file.lstrip("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    (root / "etc").mkdir()
    (root / "etc/pip.conf").write_text(_PIP_SETTINGS)
    (root / "tmp").mkdir()
    (root / "tmp").chmod(0o1777)
    (context / "Dockerfile").write_text(_BASE_DOCKERFILE)
    return context


def _wheels() -> Path:
    """What the Dockerfile's pip asks for, fetched beforehand: the build has no network."""
    lists = (CHECKOUT / "requirements.txt", CHECKOUT / "native/requirements.txt")

    def download(path: Path) -> None:
        pip = (sys.executable, "-m", "pip", "download", "--python-version=3.11", "--only-binary=:all:")
        run(*pip, "--dest", path, "--no-deps", *(f"--requirement={each}" for each in lists))
        run(*pip, "--dest", path, "hatchling")

    return cache.ensure("wheels", [each.read_text() for each in lists], "wheels for the Dockerfile", download)
