"""NIXL chained with offload. The sandbox's plugin replaces only the copy that CUDA would make."""

import json
from collections.abc import Iterator

import pytest

from sandbox.cluster.namespace import Namespace
from sandbox.process import wait_until
from tandem.cli.cluster.verify_offload import as_text
from tests.support import specs
from tests.support.cluster import fresh_namespace
from tests.support.commands import tandem
from tests.support.rendering import restricted_recipe
from tests.vllm.service import MARKS, NAME, Service, prompt

pytestmark = MARKS

BLOCK_BYTES = 128 * 46_080  # of the model in float32


@pytest.fixture(scope="module")
def offloading(cluster, operator, vllm_image) -> Iterator[Namespace]:
    """Each device holds six blocks, and decode has seven more above a disk tier.

    The docs' recipe runs the engines as a user that the image does not know.
    """
    plugin = {"spec_name": "MemcpySpec", "spec_module_path": "memcpy_offload"}
    disk = {"cpu": 7 * BLOCK_BYTES, "disk": {"size": "2Gi"}, "extra": {"spec_name": "MemcpyTieringSpec"}}
    spec = specs.real_vllm(
        NAME,
        model={"maxLength": 512},
        engine={"args": ["--kv-cache-memory-bytes", str(6 * BLOCK_BYTES)]},
        kv={
            "offload": {"cpu": "256Mi", "extra": plugin},
            "events": {"enabled": True, "topic": "kv@smollm"},
            "transfer": {"minPromptTokens": 0},  # or a late report may skip prefill
        },
        decode={"offload": disk},
        health={"stallTimeout": "2m", "restartAfter": 0},
        **restricted_recipe(),
    )
    with fresh_namespace(cluster, "offload") as namespace:
        namespace("label", "namespace", namespace.namespace, "pod-security.kubernetes.io/enforce=restricted")
        namespace.deploy(spec, 600)
        yield namespace


def test_an_evicted_prompt_comes_back_from_the_cpu_tier_and_is_handed_over(offloading: Namespace) -> None:
    service = Service(offloading)
    service.wait_healthy()

    def from_host() -> float:
        return service.prefill.metric("vllm:prompt_tokens_cached_by_source_total", source="host")

    before = service.moved()
    cold = service.complete(prompt("first"))
    service.assert_moved(before, 256)
    for other in range(3):
        service.complete(prompt(f"other {other}"))
    loaded, computed = from_host(), service.computed()

    assert service.complete(prompt("first")) == cold
    wait_until(lambda: from_host() - loaded == 256, "prefill to count two blocks from its CPU tier", 60)
    assert service.computed() == computed
    assert "left the yard" in cold
    offloading.wait_condition(NAME, "KVOffload")


def test_a_prompt_that_has_left_the_cpu_tier_too_comes_back_from_disk(offloading: Namespace) -> None:
    service = Service(offloading)

    def from_disk() -> float:
        return service.decode.metric("vllm:prompt_tokens_cached_by_source_total", source="disk")

    cold = service.complete_alone(prompt("kept"))
    for other in range(4):
        service.complete_alone(prompt(f"newer {other}"))
    loaded = from_disk()

    assert service.complete_alone(prompt("kept")) == cold
    wait_until(lambda: from_disk() - loaded == 256, "decode to count two blocks from its disk tier", 60)
    assert "left the yard" in cold


def test_verify_times_the_tier_and_counts_real_cpu_events(offloading: Namespace) -> None:
    done = tandem(offloading, "verify", NAME, "--offload", "-o", "json")
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(done.stdout)
    print(as_text(result["offload"]))  # as docs/reference/topologies.md shows it
    assert [pair["verdict"] for pair in result["pairs"]] == ["proven"]
    assert len(result["offload"]) == 2
    for tier in result["offload"]:
        assert (tier["tokens"], tier["tokensFromTier"], tier["sameText"]) == (388, 384, True)
        assert tier["cpuStoredEvents"] > 0
