"""What the fields of a service do to a real llama.cpp."""

import gguf
import numpy as np
import pytest

from sandbox.install import model
from tests.support.dataplane import http, until
from tests.support.llamacpp import add_pod, busy_slots, slots_of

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
    assert pod.metric("llamacpp:requests_processing") == 64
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
