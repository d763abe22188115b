"""Real llama.cpp in a prefill and a decode pod, from the demo's own manifest."""

import contextlib
from signal import SIGSTOP

import openai
import pytest
import yaml

from sandbox.cluster.namespace import Namespace
from sandbox.demo import MANIFESTS
from sandbox.process import CHECKOUT, wait_until
from tests.support.specs import MODEL


@pytest.mark.usefixtures("llamacpp_image")
def test_demo_manifest_hands_off_and_its_frozen_engine_is_restarted(namespace: Namespace) -> None:
    manifest = yaml.safe_load((CHECKOUT / MANIFESTS["llamacpp"]).read_text())
    name = manifest["metadata"]["name"]
    client = openai.OpenAI(base_url=f"{namespace.deploy(manifest)}/v1", api_key="none", max_retries=0)
    question = {"role": "user", "content": "What is the capital of France?"}
    options = {"model": MODEL, "messages": [question], "max_tokens": 12, "temperature": 0}

    def models() -> list[str]:
        with contextlib.suppress(openai.APIConnectionError):
            return [model.id for model in client.models.list()]
        return []

    def streamed() -> str:
        chunks = client.chat.completions.create(stream=True, **options)
        return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)

    assert wait_until(models, "the Service to answer") == [MODEL]
    assert "63 tokens" in namespace.condition(name, "KVTransfer")["message"]
    answer = client.chat.completions.create(**options)
    assert "Paris" in answer.choices[0].message.content
    assert (answer.timings["cache_n"], answer.timings["prompt_n"]) == (answer.usage.prompt_tokens - 1, 1)
    assert "Paris" in streamed()

    (pod,) = namespace.pods(name, "decode")
    assert namespace.container(pod)["restartCount"] == 0
    namespace.signal(pod, SIGSTOP)
    assert pod in namespace.wait_condition(name, "Ready", "False")["message"]
    namespace.wait_condition(name, "Ready")
    assert [namespace.container(pod, each)["restartCount"] for each in ("engine", "sidecar")] == [1, 0]
    assert "Paris" in streamed()
