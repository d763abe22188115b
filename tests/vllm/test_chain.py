"""`kv.connectors` on real vLLM: NIXL, chained with the connector that keeps blocks in files."""

from sandbox.process import wait_until
from tests.support import specs
from tests.support.cluster import fresh_namespace
from tests.vllm.service import MARKS, NAME, Service, prompt

pytestmark = MARKS

FILES = {"kv_connector": "ExampleConnector", "kv_connector_extra_config": {"shared_storage_path": "/tmp/kv"}}


def test_prefill_loads_a_prompt_from_a_chained_store_and_still_hands_it_over(cluster, operator, vllm_image):
    # With no prefix cache, only the store can have the prompt, and decode must fetch it again.
    uncached = {"args": ["--no-enable-prefix-caching"]}
    spec = specs.real_vllm(
        NAME,
        model={"maxLength": "auto"},
        kv={"connectors": [FILES], "transfer": {"minPromptTokens": 0}},  # or a late report may skip prefill
        prefill=uncached,
        decode=uncached,
        health={"stallTimeout": "2m", "restartAfter": 0},
    )
    with fresh_namespace(cluster, "chain") as namespace:
        namespace.deploy(spec, 600)
        service = Service(namespace)
        service.wait_healthy()

        def from_store():
            return service.prefill.metric("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")

        cold = service.complete(prompt("stored"))
        loaded, moved, computed = from_store(), service.moved(), service.computed()
        warm = service.complete(prompt("stored"))

        assert warm == cold and "left the yard" in cold
        wait_until(lambda: from_store() - loaded == 256, "prefill to count two blocks from the store", 60)
        service.assert_moved(moved, 256)
        assert service.computed() == computed
