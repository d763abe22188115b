"""The service under test. Requests reach its pods by port-forward, and faults by exec."""

import contextlib
import json
import time
import uuid
from collections.abc import Iterator

import httpx

from sandbox.cluster.kubectl import Object
from sandbox.metrics import total
from sandbox.process import SandboxError, say, wait_until
from tandem.api import names
from tandem.api.service import Service
from tandem.plan.observe import reasons
from tandem.state import ADMIN_PORT, INFERENCE_PORT, Phase, read_router_state
from tandem.units import seconds
from tests.contract.protocol import COMPLETIONS, events
from tests.gpu.cluster import OwnNamespace
from tests.vllm.service import prompt

PATIENCE = 120  # seconds that the operator has to act, or a stalled service to get going again
_IMAGE_PULL_SECONDS = 1800
_YOUR_OWN = "give a manifest of your own in MANIFEST"
_REMEDIES = {
    reasons.UNSCHEDULABLE: f"Free more GPUs, or {_YOUR_OWN}, with their vendor and tolerations",
    reasons.NO_CAPACITY: "This rollout needs spare GPUs, as many as the service has",
    reasons.IMAGE_PULL: f"Let the nodes reach that registry, or {_YOUR_OWN}, with a mirror or a pull secret",
    **dict.fromkeys(
        (reasons.MISSING_SECRET, reasons.MISSING_CONFIG_MAP, reasons.MISSING_CLAIM),
        "The namespace is new, so add that object to the manifest's file",
    ),
    **dict.fromkeys(
        (reasons.QUOTA_EXCEEDED, reasons.POD_SECURITY, reasons.PODS_REFUSED, reasons.FORBIDDEN),
        "The cluster's policy for new namespaces forbids it",
    ),
}
# Signals all of this container but PID 1, so that an engine's HTTP server goes on answering where it can.
_SIGNAL = """
for each in /proc/[0-9]*; do
    pid=${each#/proc/}
    [ "$pid" != 1 ] && [ "$pid" != $$ ] && [ "$each/ns/mnt" -ef /proc/$$/ns/mnt ] &&
        kill -s "$1" "$pid" && echo "$pid"
done 2>/dev/null; true
"""


class Served:
    def __init__(self, namespace: OwnNamespace, service: Service) -> None:
        self.namespace, self.service, self.name = namespace, service, service.name
        self.model = service.served_name
        health = service.spec.health
        self.restart_after = seconds(health.restart_after)
        self.start_seconds = seconds(health.startup_timeout) + _IMAGE_PULL_SECONDS
        self._told = ""

    def wait_for_the_operator(self, timeout: float = PATIENCE) -> None:
        try:
            wait_until(lambda: self.namespace.condition(self.name, "Ready"), "a status", timeout, 1)
        except SandboxError:
            raise SandboxError(
                f"no operator has acted on the service in {timeout:.0f} s. "
                "Tandem's must be running, and watch all namespaces: see docs/guides/install.md"
            ) from None

    def wait_ready(self, starts: int = 1) -> None:
        """Tells each change of status, and gives up early if status says that a person is needed."""
        stalled_since = None

        def settled() -> Object | None:
            nonlocal stalled_since
            ready, stalled = (self.namespace.condition(self.name, kind) for kind in ("Ready", "Stalled"))
            state = f"{ready['reason']}: {ready['message']}" if ready else self._told
            if state != self._told:
                say(state)
                self._told = state
            stalled_since = (stalled_since or time.monotonic()) if stalled else None
            if stalled_since and time.monotonic() - stalled_since > PATIENCE:
                return stalled
            assert ready.get("status") == "True", state
            return ready

        found = wait_until(settled, f"{self.name} to be Ready", starts * self.start_seconds, 2)
        if found["type"] == "Stalled":
            remedy = _REMEDIES.get(found["reason"], "The pods' Events and logs are shown above")
            raise SandboxError(f"{found['reason']}: {found['message']}\n{remedy}.")
        wait_until(self._is_routed, "the router to use every engine", interval=2)

    def _is_routed(self) -> bool:
        members = read_router_state(self._admin_page(names.ROUTER, "/state").content).members
        usable = {each.state.pod for each in members if each.reachable and each.state.phase == Phase.READY}
        return usable >= set(map(self.pod, self.service.roles))

    def pod(self, role: str) -> str:
        """Of a replica on several nodes, the leader."""
        pods = self.namespace.pods(self.name, role)
        if not pods:
            raise SandboxError(f"{self.name} has no {role} pod")
        return pods[0]

    @contextlib.contextmanager
    def client(self, role: str, port: int = INFERENCE_PORT) -> Iterator[httpx.Client]:
        timeout = self.restart_after + 2 * PATIENCE
        with (
            self.namespace.port_forward(self.pod(role), port) as url,
            httpx.Client(base_url=url, timeout=timeout, trust_env=False) as client,
        ):
            yield client

    def _admin_page(self, role: str, path: str) -> httpx.Response:
        try:
            with self.client(role, ADMIN_PORT) as client:
                return client.get(path).raise_for_status()
        except httpx.HTTPError as error:
            raise SandboxError(f"cannot read {path} of the {role} pod: {error!r}") from None

    def recite(self, client: httpx.Client, *, stream: bool = True) -> str | None:
        """Has the model go on with a new prompt, which it can only with the right KV. Returns the fault."""
        text = prompt(uuid.uuid4().hex[:8])
        *_, line, begun = text.splitlines()
        body = {"model": self.model, "prompt": text, "max_tokens": 16, "temperature": 0, "stream": stream}
        try:
            response = client.post(COMPLETIONS, json=body)
        except httpx.TransportError as error:
            return repr(error)
        if response.is_error:
            return f"refused with {response.status_code}: {response.text[-300:]}"
        parts = events(response.text.splitlines()) if stream else [response.json(), "[DONE]"]
        if errors := [part for part in parts if isinstance(part, dict) and "error" in part]:
            return f"refused in the stream: {json.dumps(errors[0])}"
        if parts[-1:] != ["[DONE]"]:
            return f"cut short: {response.text[-300:]}"
        answer = begun + "".join(choice["text"] for part in parts[:-1] for choice in part["choices"])
        return None if answer.startswith(line) else f"wrong text: {answer!r}, not {line!r}"

    def transferred(self) -> float:
        """How many requests decode has served with prefill's KV."""
        page = self._admin_page("decode", "/metrics").text
        return total(page, "tandem_sidecar_handoffs_total", outcome="transferred")

    @contextlib.contextmanager
    def handing_off(self, requests: int) -> Iterator[None]:
        """Decode can compute a prompt itself, so a right answer alone does not show a hand-off."""
        before = self.transferred()
        yield
        expected = before + (requests if self.service.transfer else 0)

        def counted() -> bool:
            assert self.transferred() == expected
            return True

        wait_until(counted, f"decode to count {requests} hand-offs", 30)

    @contextlib.contextmanager
    def frozen(self, pod: str) -> Iterator[None]:
        def signal(name: str) -> str:
            return self.namespace("exec", pod, "-c", names.ENGINE, "--", "sh", "-c", _SIGNAL, "-", name)

        if not signal("STOP"):
            raise SandboxError("the engine is only PID 1. Set podTemplate.spec.shareProcessNamespace")
        try:
            yield
        finally:
            with contextlib.suppress(SandboxError):  # it is being restarted
                signal("CONT")
