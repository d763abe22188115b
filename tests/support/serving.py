"""A simulated service on fake GPUs, and the proof that a change to it lost and mispaired no request."""

import contextlib
import functools
import json
import threading
import uuid

import httpx

from sandbox.process import wait_until
from tests.support import specs
from tests.support.cluster import fresh_namespace
from tests.support.gpus import fake_gpus
from tests.support.simulator import SimulatorControl
from tests.support.traffic import stream, streaming_load, wait_answer

CONTROL_PORT = 8300
KV_KEY = "tandem.dev/kv-key"


def faults(**settings):
    """For `env`. An answer of ten tokens takes two seconds, so every step of a rollout meets open streams."""
    return [
        {"name": "SIMULATOR_CONTROL_PORT", "value": str(CONTROL_PORT)},
        {"name": "SIMULATOR_FAULTS", "value": json.dumps({"token_seconds": 0.2} | settings)},
    ]


def new_weights():
    return {"revision": uuid.uuid4().hex[:8]}


class Served:
    def __init__(self, namespace, name, gpus):
        self.namespace, self.name, self.gpus = namespace, name, gpus

    def edit(self, **spec):
        self.namespace.patch("tdm", self.name, {"spec": spec})

    def condition(self, kind):
        return self.namespace.condition(self.name, kind)

    def wait_ready(self):
        self.namespace.wait_condition(self.name, "Ready", timeout=500)

    def wait_stalled(self, reason):
        def reached():
            stalled = self.condition("Stalled")
            assert stalled.get("reason") == reason, stalled
            return stalled["message"]

        return wait_until(reached, f"Stalled for the reason {reason}", 500)

    @property
    def status(self):
        return self.namespace.get("tdm", self.name)["status"]

    def pods(self, *roles):
        """Of both pools by default."""
        return [
            pod for role in roles or ("prefill", "decode") for pod in self.namespace.pods(self.name, role)
        ]

    def runs(self, *roles):
        """Changes if an engine's pod is replaced, or its container restarted."""
        return {pod: self.namespace.container(pod)["containerID"] for pod in self.pods(*roles)}

    def every_pod(self, role):
        return self.namespace.items("pods", f"tandem.dev/service={self.name},tandem.dev/role={role}")

    def simulator(self, pod):
        return SimulatorControl(self.namespace.pod_url(pod, CONTROL_PORT))

    @contextlib.contextmanager
    def under_load(self, clients=4, key=""):
        url = self.namespace.service_url(self.name)
        wait_answer(url, key)
        ask = functools.partial(stream, key=key)
        with HandOffs(self) as seen, streaming_load(url, clients, tokens=10, ask=ask, most=20_000) as load:
            load.wait_more(clients)
            load.handoffs = seen.pairs
            yield load
            load.wait_more(clients)
        assert load.failures == []
        assert [pair for pair in seen.pairs if pair[0] != pair[1]] == [], "KV crossed between keys"


class HandOffs:
    """The KV keys at both ends of hand-offs, from the decode engines' own record of what they were sent."""

    def __init__(self, served):
        self.pairs = set()
        self._served, self._keys, self._engines = served, {}, {}
        self._forwards = contextlib.ExitStack()
        self._stop, self._thread = threading.Event(), threading.Thread(target=self._watch)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()
        with self._forwards:
            self._read()

    def _watch(self):
        while not self._stop.wait(2):  # a drain lasts longer
            self._read()

    def _read(self):
        records = []
        for pod in self._served.every_pod("decode"):
            if address := pod["status"].get("podIP"):
                if address not in self._engines:
                    forward = self._served.namespace.cluster.forward(address, CONTROL_PORT)
                    self._engines[address] = f"{self._forwards.enter_context(forward)}/simulator/requests"
                with contextlib.suppress(httpx.TransportError):  # it is loading, or has gone
                    answer = httpx.get(self._engines[address], timeout=3, trust_env=False, verify=False)
                    records.append((pod["metadata"]["labels"][KV_KEY], answer.json()))
        for pod in self._served.every_pod("prefill"):
            self._keys[pod["status"].get("podIP")] = pod["metadata"]["labels"][KV_KEY]
        for key, requests in records:
            sources = (json.loads(each["body"] or "{}").get("kv_transfer_params") or {} for each in requests)
            hosts = {source.get("remote_host") for source in sources} - {None}
            self.pairs |= {(self._keys[host], key) for host in hosts & self._keys.keys()}


@contextlib.contextmanager
def served(cluster, name, gpus, build=specs.simulated, **spec):
    with fresh_namespace(cluster, name) as namespace, fake_gpus(namespace, gpus) as offered:
        namespace.apply(build(name, **{"gpu": offered.spec, "engine": {"env": faults()}} | spec))
        yield Served(namespace, name, offered)
