"""The operator as a real process on the loopback API server, with no more rights than its chart gives it."""

import contextlib
import os
import subprocess
import sys
import uuid
from pathlib import Path

import yaml

from sandbox.cluster.kubectl import Kubectl
from sandbox.process import CHECKOUT, wait_until
from tests.support.rendering import manifest
from tests.support.wiretap import Wiretap

CHART = CHECKOUT / "charts/tandem"
IMAGE = "example.com/tandem:1"
CHILD_KINDS = ("configmaps", "networkpolicies", "services", "controllerrevisions", "deployments")
TANDEM = (sys.executable, "-m", "tandem")


class OperatorProcess:
    """It serves one namespace, so that tests which share the API server do not meet."""

    def __init__(self, kubectl: Kubectl, tap: Wiretap, directory: Path) -> None:
        self.kubectl = kubectl
        self.tap = tap
        self._log = directory / "operator.log"
        self._kubeconfig = directory / "kubeconfig"
        self._process = None

    def install_rights(self) -> None:
        release = self.kubectl.namespace[-6:] + "-tandem"
        only = ("--set=image.repository=unused", "--show-only=templates/rbac.yaml")
        self.kubectl("apply", "-f", "-", stdin=self.kubectl.helm("template", release, CHART, *only))
        token = self.kubectl("create", "token", f"{release}-operator").strip()
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": self.tap.url}}],
            "users": [{"name": "u", "user": {"token": token}}],
        }
        self._kubeconfig.write_text(yaml.safe_dump(config))

    def start(self, image: str = IMAGE, program=TANDEM) -> None:
        flags = ["--image", image, "--namespace", self.kubectl.namespace, "--kubeconfig", self._kubeconfig]
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                [*program, "operator", *flags], stdout=log, stderr=log, cwd=self._log.parent, env=env
            )

    def stop(self) -> int | None:
        if self._process is None:
            return None
        self._process.terminate()
        try:
            return self._process.wait(60)
        finally:
            self._process.kill()

    @contextlib.contextmanager
    def stopped(self, then_image: str = IMAGE):
        assert self.stop() == 0, self.log()
        try:
            yield
        finally:
            self.start(then_image)

    def log(self) -> str:
        return self._log.read_text() if self._log.exists() else ""

    def create(self, name: str, **spec) -> dict:
        """Apply a service, and return once its pods exist."""
        self.kubectl.apply(manifest({"name": name}, **spec))
        self.kubectl.wait_condition(name, "Reconciling")
        wanted = sum(each["spec"]["replicas"] for each in self.children(name, "deployments"))
        wait_until(lambda: len(self.children(name, "pods")) == wanted, f"the pods of {name}", interval=0.1)
        return self.kubectl.get("tdm", name)

    def children(self, name: str, *kinds: str, role: str = "") -> list[dict]:
        selector = f"tandem.dev/service={name}" + (f",tandem.dev/role={role}" if role else "")
        return [
            {"kind": kind, **child}
            for kind in kinds or CHILD_KINDS
            for child in self.kubectl.items(kind, selector)
        ]

    def fingerprint(self, name: str, *kinds: str, role: str = "") -> dict:
        """Changes if a child is made, removed, replaced or edited."""
        return {
            (child["kind"], child["metadata"]["name"]): (
                child["metadata"]["uid"],
                child["metadata"].get("generation") or child["metadata"]["resourceVersion"],
            )
            for child in self.children(name, *kinds, role=role)
        }

    def catch_up(self) -> None:
        """Return once the operator has been through all that was in its queue, which it takes in order."""
        name = f"marker-{uuid.uuid4().hex[:6]}"
        # Twice, since one that has just started may list the marker before the rest.
        for replicas in (1, 2):
            self.kubectl.apply(manifest({"name": name}, paused=True, decode={"replicas": replicas}))
            wait_until(lambda: self.kubectl.condition(name, "Ready"), "the operator", interval=0.1)
        self.kubectl.delete("tdm", name)


@contextlib.contextmanager
def operator_process(api_server, directory: Path, program=TANDEM):
    kubectl = Kubectl(api_server.kubeconfig, f"t-operator-{uuid.uuid4().hex[:6]}")
    kubectl("create", "namespace", kubectl.namespace)
    with Wiretap(api_server.kubeconfig) as tap:
        operator = OperatorProcess(kubectl, tap, directory)
        try:
            operator.install_rights()
            operator.start(program=program)
            yield operator
        finally:
            operator.stop()
            print(operator.log())
            kubectl.delete("namespace", kubectl.namespace)
