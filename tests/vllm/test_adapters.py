"""Live adapters on a pair of real vLLM. The adapters are noise, so each gives a text of its own."""

import base64
import json
import struct
from signal import SIGKILL

import numpy as np
import pytest

from sandbox.process import wait_until
from tests.support import specs
from tests.support.cluster import fresh_namespace
from tests.vllm.service import MARKS, NAME, Service, prompt

pytestmark = MARKS

RANK, HIDDEN, VALUES, LAYERS = 8, 576, 192, 6  # of the model's v_proj
FILES = ("adapter_config.json", "adapter_model.safetensors")


def adapter_files(seed):
    random, header, data = np.random.default_rng(seed), {}, b""
    for layer in range(LAYERS):
        for half, shape in (("A", (RANK, HIDDEN)), ("B", (VALUES, RANK))):
            tensor = random.normal(size=shape).astype("<f4").tobytes()
            name = f"base_model.model.model.layers.{layer}.self_attn.v_proj.lora_{half}.weight"
            header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data + tensor)]}
            data += tensor
    text = json.dumps(header).encode()
    config = {
        "peft_type": "LORA",
        "r": RANK,
        "lora_alpha": RANK,
        "target_modules": ["v_proj"],
        "bias": "none",
    }
    return json.dumps(config).encode(), struct.pack("<Q", len(text)) + text + data


@pytest.fixture
def namespace(cluster, operator, vllm_image):
    files = {
        f"{folder}/{name}": content
        for seed, folder in enumerate(("first", "second"))
        for name, content in zip(FILES, adapter_files(seed), strict=True)
    }
    files |= {f"cut/{name}": files[f"first/{name}"][:2000] for name in FILES}
    data = {path.replace("/", "-"): base64.b64encode(content).decode() for path, content in files.items()}
    items = [{"key": path.replace("/", "-"), "path": path} for path in files]
    pod = {
        "volumes": [{"name": "adapters", "configMap": {"name": "adapters", "items": items}}],
        "containers": [{"name": "engine", "volumeMounts": [{"name": "adapters", "mountPath": "/adapters"}]}],
    }
    spec = specs.real_vllm(
        NAME,
        model={"adapterLoading": "live"},
        kv={"transfer": {"minPromptTokens": 0}},
        podTemplate={"spec": pod},
        health={"stallTimeout": "2m", "restartAfter": 0},
    )
    with fresh_namespace(cluster, "adapters") as namespace:
        config_map = {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": "adapters"},
            "binaryData": data,
        }
        namespace("create", "-f", "-", stdin=json.dumps(config_map))
        namespace.deploy(spec, 600)
        yield namespace


def test_adapters_come_change_and_go_with_no_restart(namespace):
    service, text = Service(namespace), prompt("adapted")
    service.wait_healthy()

    def edit(**folders):
        adapters = [{"name": name, "uri": f"file:///adapters/{folder}"} for name, folder in folders.items()]
        namespace.patch("tdm", NAME, {"spec": {"model": {"adapters": adapters}}})
        namespace.wait_condition(NAME, "Ready")

    def ask(model):
        options = {
            "max_tokens": 8,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        *events, last = service.client.completions.create(model=model, prompt=text, **options)
        assert {each.model for each in events} == {model}
        return "".join(
            each.choices[0].text for each in events
        ), last.usage.prompt_tokens_details.cached_tokens

    def listed():
        return [each.id for each in service.client.models.list()]

    plain, _ = ask(specs.MODEL)
    edit(noise="first", broken="cut")
    assert listed() == [specs.MODEL, "noise"]
    assert "cannot load broken" in "".join(namespace.get("tdm", NAME)["status"]["warnings"])
    moved = service.moved()
    first, cached = ask("noise")
    service.assert_moved(moved, 256)
    assert (first != plain, cached, ask("noise")[1] > 0) == (True, 0, True)

    edit(noise="second", control="second")
    second, cached = ask("noise")
    assert (second != first, cached, second) == (True, 0, ask("control")[0])
    assert ask(specs.MODEL)[0] == plain
    assert (service.prefill.restarts(), service.decode.restarts()) == (0, 0)

    edit(noise="second")
    assert listed() == [specs.MODEL, "noise"]
    namespace.signal(service.decode.name, SIGKILL)
    wait_until(service.decode.restarts, "the engine's restart")
    service.wait_healthy()
    assert ask("noise")[0] == second
