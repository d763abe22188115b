"""One prefill and one decode pod of real vLLM, shared by all tests here, since an engine starts slowly."""

from collections.abc import Iterator

import pytest

from sandbox.cluster.namespace import Namespace
from tests.support import specs
from tests.support.cluster import fresh_namespace
from tests.vllm.service import LEASE, NAME, RESTART_AFTER, STALL_TIMEOUT, Service


@pytest.fixture(scope="package")
def shared_namespace(cluster, operator, vllm_image) -> Iterator[Namespace]:
    with fresh_namespace(cluster, "vllm") as namespace:
        health = {"stallTimeout": f"{STALL_TIMEOUT}s", "restartAfter": f"{RESTART_AFTER}s"}
        transfer = {"lease": f"{LEASE}s", "minPromptTokens": 0}  # or a late report may skip prefill
        namespace.deploy(specs.real_vllm(NAME, health=health, kv={"transfer": transfer}), 600)
        yield namespace


@pytest.fixture
def service(shared_namespace: Namespace) -> Service:
    """The service, healthy again after whatever the last test did to it."""
    service = Service(shared_namespace)
    service.wait_healthy()
    return service
