"""What the fields of a service do to a real llama.cpp."""

import json
import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import gguf
import numpy as np
import pytest

from sandbox.install import model, programs
from sandbox.process import SandboxError, run
from tandem.engines.llamacpp.launch import SLOT_FOLDER
from tests.support.dataplane import http, until
from tests.support.launches import example_names, examples, launch_of
from tests.support.llamacpp import add_pod, busy_slots, slots_of
from tests.support.run import or_skip

ROLES = ("prefill", "decode")
ONE_SLOT = {"batching": {"maxSequences": 1}}


def ask(pod, prompt, tokens=1, **fields):
    answer = pod.post({"prompt": prompt, "n_predict": tokens, "temperature": 0, **fields}, "/completion")
    assert answer.status_code == 200, answer.text
    return answer.json()


def test_64_slots_each_have_the_whole_length_and_leave_threads_for_probes(rig):
    pod = add_pod(rig, model={"maxLength": 256}, decode={"batching": {"maxSequences": 64}})
    rig.start()
    assert [slot["n_ctx"] for slot in slots_of(pod)] == [256] * 64
    for _ in range(70):
        rig.enter_context(pod.send_and_stay({"prompt": "a", "ignore_eos": True}))
    until(lambda: busy_slots(pod) == 64)
    until(lambda: pod.metric("llamacpp:requests_processing") == 64)  # after a slow step, it is an old reading
    assert http.get(f"{pod.admin}/readyz").status_code == 200


@pytest.mark.parametrize(("size", "kept"), [("64Mi", True), (0, False)])
def test_the_cpu_tier_keeps_a_prompt_that_has_left_its_slot(rig, size, kept):
    pod = add_pod(rig, kv={"offload": {"cpu": size}}, decode=ONE_SLOT)
    rig.start()
    prompt = "One, two, three, four, five, six"
    ask(pod, prompt)
    ask(pod, "Something else")
    assert (ask(pod, prompt)["timings"]["cache_n"] > 8) == kept


def write_adapter(path):
    """Of rank 1, and random: it only has to change the answer."""
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 1.0)
    for half, shape in (("a", (1, 576)), ("b", (192, 1))):
        writer.add_tensor(f"blk.0.attn_v.weight.lora_{half}", random.normal(size=shape).astype("float32"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_the_models_name_chooses_an_adapter_and_no_kv_crosses_between_them(rig, tmp_path):
    write_adapter(tmp_path / "noise.gguf")
    adapters = [{"name": "noise", "uri": f"file://{tmp_path}/noise.gguf"}]
    pod = add_pod(rig, model={"adapters": adapters}, decode=ONE_SLOT)
    rig.start()
    base, adapted, again = (ask(pod, "1, 2, 3, 4,", 3, model=name) for name in ("qwen", "noise", "qwen"))
    assert base["content"] == again["content"] == " 5," != adapted["content"]
    assert adapted["timings"]["cache_n"] == again["timings"]["cache_n"] == 0
    assert pod.post({"messages": [], "max_tokens": 1}, "/v1/messages").status_code == 404


@pytest.mark.parametrize("method", ["draft", "ngram"])
def test_speculation_proposes_tokens_that_are_accepted(rig, method):
    speculative = {"method": method}
    if method == "draft":
        speculative["model"] = f"file://{model.gguf()}"
    pod = add_pod(rig, engine={"speculative": speculative}, decode=ONE_SLOT)
    rig.start()
    assert ask(pod, "a b c d e f g h " * 2 + "a b", 6)["timings"]["draft_n_accepted"] > 0


def test_an_embedding_may_be_longer_than_the_servers_own_batch(rig):
    pod = add_pod(
        rig, "decode", "--pooling", "mean", model={"task": "embed", "maxLength": None}, decode=ONE_SLOT
    )
    rig.start()
    answer = pod.post({"input": [500] * 600}, "/v1/embeddings")
    assert answer.status_code == 200, answer.text
    assert answer.json()["usage"]["prompt_tokens"] == 600


def handed_over(decode):
    """How many tokens of a new prompt of 40 decode did not compute."""
    body = {"prompt": list(range(500, 540)), "n_predict": 1}
    answer = decode.post(body, "/completion", headers={"x-prefiller-url": "http://qwen-prefill:8000"})
    assert answer.status_code == 200, answer.text
    return answer.json()["timings"]["cache_n"]


def test_a_pair_hands_over_keys_and_values_of_different_types(rig):
    pool = ONE_SLOT | {"args": ["-ctv", "q4_0"]}
    _, decode = (
        add_pod(rig, role, "-lv", "4", kv={"dtype": "q8_0"}, prefill=pool, decode=pool) for role in ROLES
    )
    rig.start()
    assert handed_over(decode) == 39
    assert re.search(r"K \(q8_0\).*V \(q4_0\)", decode.server.log.read_text())


@pytest.mark.parametrize("uncached", ROLES)
def test_a_pair_hands_off_with_prefix_caching_off_in_one_pool(rig, uncached):
    pools = dict.fromkeys(ROLES, ONE_SLOT) | {uncached: ONE_SLOT | {"args": ["--no-cache-prompt"]}}
    pods = {role: add_pod(rig, role, **pools) for role in ROLES}
    rig.start()
    assert handed_over(pods["decode"]) == 39
    for role, pod in pods.items():
        body = {"prompt": list(range(600, 640)), "n_predict": 1}
        *_, again = [http.post(f"{pod.server.url}/completion", json=body).json() for _ in range(2)]
        assert again["timings"]["cache_n"] == (0 if role == uncached else 39)


@pytest.fixture
def hub_with_a_projector(tmp_path, monkeypatch):
    """The repository org/model, on loopback. Its projector is empty, so a server that loads it exits."""
    commit, root = "c" * 40, tmp_path / "hub"
    files = {
        "api/models/org/model/refs": {"branches": [{"name": "main", "targetCommit": commit}]},
        f"api/models/org/model/tree/{commit}": [
            {"type": "file", "path": name} for name in ("model-Q8_0.gguf", "mmproj-model-Q8_0.gguf")
        ],
        f"org/model/resolve/{commit}/mmproj-model-Q8_0.gguf": {},
    }
    for path, content in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(json.dumps(content))
    with or_skip():
        (root / f"org/model/resolve/{commit}/model-Q8_0.gguf").symlink_to(model.gguf())
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=root)) as server:
        threading.Thread(target=server.serve_forever).start()
        monkeypatch.setenv("MODEL_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "downloads"))
        yield {"uri": "hf://org/model", "file": "model-Q8_0.gguf"}
        server.shutdown()


def test_a_pair_hands_off_though_its_repository_has_a_projector(rig, hub_with_a_projector):
    pods = []
    for role in ROLES:  # one after the other, since they share the downloads
        pods.append(add_pod(rig, role, model=hub_with_a_projector, prefill=ONE_SLOT, decode=ONE_SLOT))
        pods[-1].server.wait_healthy()
    rig.start()
    assert handed_over(pods[1]) == 39


def parse(words, folder):
    """The server reads every argument, and then prints its help."""
    with or_skip():
        server = programs.llamacpp() / "llama-server"
    run(server, *(word.replace(SLOT_FOLDER, str(folder)) for word in words), "--help")


@pytest.mark.parametrize("name", example_names("llamacpp"))
def test_the_servers_own_parser_takes_each_example(name, tmp_path):
    for subject in examples(name):
        for role in subject.roles:
            words = launch_of(subject, role).args
            parse(words, tmp_path)
            with pytest.raises(SandboxError, match="Unsupported cache type"):
                parse([*words, "--cache-type-k", "q3"], tmp_path)
