"""The example of a shared platform, on real llama.cpp."""

import json
import tarfile

import openai
import pytest
import yaml

from sandbox.process import CHECKOUT, wait_until
from tests.support.argocd import health
from tests.support.commands import tandem
from tests.support.traffic import streaming_load

KEYS = {"search": "search-0123456789abcdef", "batch": "batch-0123456789abcdef"}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def ask(url, tenant, model):
    """Returns what was wrong."""
    try:
        with openai.OpenAI(base_url=f"{url}/v1", api_key=KEYS[tenant], max_retries=0, timeout=300) as api:
            chunks = api.chat.completions.create(
                model=model, messages=QUESTION, max_tokens=12, temperature=0, stream=True
            )
            text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
    except openai.OpenAIError as error:
        return repr(error)
    return None if "Paris" in text else text


def models(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEYS["batch"]) as api:
        return [model.id for model in api.models.list()]


def bug_report(namespace, name, folder):
    done = tandem(namespace, "report", name, "--file", str(folder / "report.tar.gz"))
    assert done.returncode == 0, done
    with tarfile.open(folder / "report.tar.gz") as archive:
        return {each.name.partition("/")[2]: archive.extractfile(each).read().decode() for each in archive}


@pytest.mark.usefixtures("llamacpp_image")
def test_one_model_rolls_and_the_other_wakes_behind_one_address(namespace, tmp_path):
    lines = "".join(f"{name}: {key}\n" for name, key in KEYS.items())
    namespace("create", "secret", "generic", "keys", f"--from-literal=api-keys={lines}")
    for each in yaml.safe_load_all((CHECKOUT / "examples/platform/two-models.yaml").read_text()):
        namespace.apply(each)
    namespace.wait_condition("chat", "Ready", timeout=400)
    namespace("wait", "tdme/llm", "--for=condition=Ready", "--timeout=300s")
    url = namespace.service_url("llm")
    wait_until(lambda: namespace.condition("rare", "Available").get("reason") == "ScaledToZero", "sleep", 300)
    wait_until(lambda: ask(url, "search", "chat") is None, "a first answer")
    # Each pod gets its settings in its own time, and lists a service once that has answered within a second.
    pods = namespace.items("pods", "tandem.dev/endpoint=llm")
    fronts = [namespace.pod_url(pod["metadata"]["name"]) for pod in pods]
    wait_until(lambda: all(len(models(each)) == 3 for each in fronts), "each pod to list every model")
    old = namespace.pods("chat", "decode")

    assert models(url) == ["assistant", "chat", "rare"]
    assert (namespace.pods("rare", "decode"), health(namespace.get("tdme", "llm"))[0]) == ([], "Healthy")
    with streaming_load(url, 2, 0, ask=lambda url, _: ask(url, "batch", "assistant")) as load:
        namespace.patch("tdm", "chat", {"spec": {"model": {"maxLength": 512}}})
        assert ask(url, "search", "rare") is None
        wait_until(lambda: set(old).isdisjoint(namespace.pods("chat", "decode")), "the rollout", 400)
        namespace.wait_condition("chat", "Ready", timeout=400)
        load.wait_more(2)

    assert load.failures == []
    files = bug_report(namespace, "chat", tmp_path)
    logs = [line for name, text in files.items() if "-router-" in name for line in text.splitlines()]
    assert {each.get("tenant") for each in map(json.loads, logs) if each.get("completionTokens")} == set(KEYS)
    assert all(f"logs/{pod}.log" in files for pod in namespace.pods("chat", "decode"))
    assert ("POOL" in files["status.txt"], json.loads(files["events.json"]) != []) == (True, True)
    assert not [word for word in (*KEYS.values(), "France") for text in files.values() if word in text]
