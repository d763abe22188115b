"""Fake GPUs on the sandbox's node: an extended resource that the scheduler counts and no device backs."""

import contextlib
import uuid

from sandbox.process import wait_until


class FakeGpus:
    """Tests share the node, so each has a resource name of its own."""

    def __init__(self, kubectl):
        self._kubectl = kubectl
        self._node = kubectl.items("nodes")[0]["metadata"]["name"]
        self.resource = f"example.com/gpu-{uuid.uuid4().hex[:6]}"
        self.spec = {"vendor": "nvidia", "resource": self.resource}  # for spec.gpu

    def offer(self, count):
        """Returns once the kubelet, which admits pods by its own copy of the node, has seen them."""
        self._patch(str(count))

        def allocatable():
            return self._kubectl.get("node", self._node)["status"]["allocatable"].get(self.resource)

        wait_until(lambda: allocatable() == str(count), f"{count} of {self.resource}")

    def withdraw(self):
        self._patch(None)

    def _patch(self, count):
        status = {"status": {"capacity": {self.resource: count}}}
        self._kubectl.patch("node", self._node, status, subresource="status")


@contextlib.contextmanager
def fake_gpus(kubectl, count):
    gpus = FakeGpus(kubectl)
    try:
        gpus.offer(count)
        yield gpus
    finally:
        gpus.withdraw()
