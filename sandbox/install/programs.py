"""The cluster's programs, llama.cpp, and the Python environment of Tandem's image."""

import platform
from pathlib import Path

from sandbox.install import cache, packages
from sandbox.process import CHECKOUT, UnavailableError, run

KUBERNETES = "1.34.3"
LLAMACPP_BUILD = "9222"


def _from_conda(name: str, what: str, *specs: str) -> Path:
    return cache.ensure(name, specs, what, lambda path: packages.conda(path, specs))


def _from_debian(name: str, package: str) -> Path:
    return cache.ensure(name, [package], name, lambda path: packages.debian(path, [package]))


def clients() -> Path:
    """The directory that holds kubectl and helm."""
    specs = (f"kubernetes-client={KUBERNETES}", "kubernetes-helm=4")
    return _from_conda("clients", "kubectl and Helm", *specs) / "bin"


def control_plane() -> Path:
    """The directory that holds etcd, the Kubernetes servers and openssl."""
    if platform.system() != "Linux":
        raise UnavailableError("the sandbox's API server runs only on Linux")
    specs = (f"kubernetes-server={KUBERNETES}", "etcd", "openssl")
    return _from_conda("control-plane", "etcd and the Kubernetes control plane", *specs) / "bin"


def node() -> Path:
    """A prefix with the kubelet and its runtime, and the distribution's programs under debian/."""
    specs = (f"kubernetes-node={KUBERNETES}", "runc", "cni-plugins", "coredns")
    names = ("containerd", "nftables", "iproute2")

    def build(path: Path) -> None:
        packages.conda(path, specs)
        packages.debian(path / "debian", names)

    return cache.ensure("node", (*specs, *names), "the kubelet and containerd", build)


def kind() -> Path:
    return _from_conda("kind", "kind", "kubernetes-kind") / "bin/kind"


def k6() -> Path:
    return _from_conda("k6", "k6", "k6") / "bin/k6"


def curl() -> Path:
    return _from_conda("curl", "curl", "curl") / "bin/curl"


def prometheus() -> Path:
    return _from_conda("prometheus", "Prometheus", "prometheus") / "bin/prometheus"


def promtool() -> Path:
    """conda-forge's Prometheus comes without it."""
    return _from_debian("promtool", "prometheus") / "usr/bin/promtool"


def buildah() -> Path:
    return _from_conda("buildah", "buildah", "buildah>=1.43") / "bin/buildah"


def netavark() -> Path:
    """The directory that holds it. buildah insists on it, even for a build with no network."""
    return _from_debian("netavark", "netavark") / "usr/lib/podman"


def python() -> Path:
    """A prefix with Python and nothing else, as in the Dockerfile's base image."""
    return _from_conda("python", "Python for a base image", "python=3.11")


def gcc() -> Path:
    """A prefix with a C compiler and its own C library's headers."""
    return _from_conda("gcc", "GCC", "gcc=14")


def llamacpp() -> Path:
    """The directory that holds llama-server."""
    return _from_conda("llamacpp", "llama.cpp", f"llama.cpp =={LLAMACPP_BUILD} cpu*") / "bin"


def runtime() -> Path:
    """A Python with just what the Dockerfile installs, so that a missing dependency shows in tests."""
    requirements = CHECKOUT / "requirements.txt"
    specs = ("python=3.11", "pip")

    def build(path: Path) -> None:
        packages.conda(path, specs)
        run(path / "bin/python", "-I", "-m", "pip", "install", "--no-deps", "-r", requirements)

    recipe = (*specs, requirements.read_text())
    return cache.ensure("runtime", recipe, "Python for Tandem's image", build) / "bin/python"
