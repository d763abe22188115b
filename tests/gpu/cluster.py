"""A namespace of the tests' own on a user's cluster, reached only through kubectl."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from sandbox.cluster.kubectl import Object
from sandbox.cluster.namespace import Workloads
from sandbox.install import programs
from sandbox.process import SandboxError, run, say, wait_until
from tandem.api import names

_SERVICES = f"{names.PLURAL}.{names.GROUP}"
_PERMISSIONS = (
    *(f"{verb} {_SERVICES}" for verb in ("create", "get", "patch")),
    *("list pods", "list events", "get pods --subresource=log"),
    *(f"create pods --subresource={each}" for each in ("exec", "portforward")),
)
_REMOVAL_SECONDS = 600


class OwnNamespace(Workloads):
    """Reads run kubectl too, since only it knows every way of logging in."""

    def __init__(self, context: str) -> None:
        super().__init__(Path(), f"tandem-test-{os.urandom(4).hex()}")
        self._kubectl = shutil.which("kubectl") or str(programs.clients() / "kubectl")
        # Fixed now, so that a `use-context` in another shell cannot move the run.
        self.context = context or self._current_context()

    def _current_context(self) -> str:
        try:
            return run(self._kubectl, "config", "current-context").strip()
        except SandboxError:
            raise SandboxError("your kubeconfig has no current context. Set KUBECONFIG, or CONTEXT") from None

    @property
    def env(self) -> dict[str, str]:
        return {}

    @property
    def command(self) -> list[str]:
        return [self._kubectl, f"--context={self.context}", "-n", self.namespace]

    def __call__(self, *arguments: str | Path, stdin: str | None = None) -> str:
        return super().__call__("--request-timeout=60s", *arguments, stdin=stdin)

    def find(self, kind: str, name: str) -> Object | None:
        return json.loads(self("get", kind, name, "--ignore-not-found", "-o", "json") or "null")

    def get(self, kind: str, name: str) -> Object:
        return json.loads(self("get", kind, name, "-o", "json"))

    def items(self, kind: str, selector: str = "") -> list[Object]:
        return json.loads(self("get", kind, f"--selector={selector}", "-o", "json"))["items"]

    def require(self, *permissions: str) -> None:
        def is_granted(permission: str) -> bool:
            with contextlib.suppress(SandboxError):
                return self("auth", "can-i", *permission.split()).startswith("yes")
            return False

        if missing := [each for each in permissions if not is_granted(each)]:
            raise SandboxError(f"in context {self.context} you may not: {'; '.join(missing)}")


@contextlib.contextmanager
def own_namespace(context: str) -> Iterator[OwnNamespace]:
    namespace = OwnNamespace(context)
    _check(namespace)
    name = namespace.namespace
    say(f"Creating the namespace {name} in context {namespace.context}")
    namespace("create", "namespace", name)  # fails if it exists, so only our own is ever removed
    try:
        namespace.require(*_PERMISSIONS)
        yield namespace
    finally:
        say(f"Removing the namespace {name}")
        namespace.delete("namespace", name)
        with contextlib.suppress(SandboxError):  # frees the GPUs at once, where a frozen engine would drain
            namespace("delete", "pods", "--all", "--grace-period=1", "--wait=false")
        wait_until(lambda: not namespace.find("namespace", name), f"{name} to go", _REMOVAL_SECONDS, 2)


def _check(namespace: OwnNamespace) -> None:
    try:
        served = namespace("api-versions").split()
    except SandboxError as error:
        cause = str(error).splitlines()[-1]
        raise SandboxError(f"cannot use the context {namespace.context}: {cause}") from None
    if names.API_VERSION not in served:
        raise SandboxError(
            f"Tandem is not installed in context {namespace.context}: see docs/guides/install.md"
        )
    namespace.require("create namespaces", "get namespaces", "delete namespaces")
