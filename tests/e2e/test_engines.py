"""The rendered command line, sidecar and router of each engine that needs GPUs, on the simulator."""

import contextlib

import httpx
import pytest

from sandbox import images
from sandbox.process import wait_until
from tests.support import specs
from tests.support.dataplane import http, text_of
from tests.support.gpus import fake_gpus
from tests.support.simulator import expected_text, metric

PROMPT = "the quick brown fox"


def deploy(namespace, engine, gpus, **spec):
    url = namespace.deploy(
        specs.simulated(engine={"image": images.SIMULATOR, **engine}, gpu=gpus.spec, **spec)
    )

    def answers():
        with contextlib.suppress(httpx.TransportError):
            return http.get(f"{url}/v1/models").status_code != 503
        return False

    wait_until(answers, "the Service to answer")
    return url


@pytest.mark.parametrize(
    "engine",
    [
        {"type": "sglang", "version": "1.0.1"},
        {"type": "trtllm", "version": "1.2.1", "command": ["trtllm-serve"]},
    ],
    ids=lambda engine: engine["type"],
)
def test_a_pair_is_proven_and_hands_off(namespace, engine):
    with fake_gpus(namespace, 2) as gpus:
        url = deploy(namespace, engine, gpus)
        assert namespace.condition("demo", "KVTransfer")["status"] == "True"
        body = {"model": specs.MODEL, "prompt": PROMPT, "max_tokens": 4, "stream": True}
        assert text_of(http.post(f"{url}/v1/completions", json=body)) == expected_text(PROMPT, 4)
        (decode,) = namespace.pods("demo", "decode")
        counts = http.get(f"{namespace.pod_url(decode, 8001)}/metrics").text
        assert metric(counts, "tandem_sidecar_handoffs_total", outcome="transferred") == 1


def test_triton_serves_under_mpirun(namespace):
    with fake_gpus(namespace, 2) as gpus:
        engine, decode = {"type": "triton", "version": "26.07"}, {"parallelism": {"tensor": 2}}
        url = deploy(namespace, engine, gpus, prefill=None, decode=decode)
        body = {"text_input": PROMPT, "sampling_param_max_tokens": 4}
        answer = http.post(f"{url}/v2/models/tensorrt_llm/generate", json=body)
        assert answer.json()["text_output"] == expected_text(PROMPT, 4)
        assert http.post(f"{url}/v2/repository/index").status_code == 404
