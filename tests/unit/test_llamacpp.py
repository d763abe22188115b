"""What llama.cpp's fields render, and which are refused."""

import pytest

from tandem.engines.llamacpp.launch import SLOT_FOLDER
from tests.support.rendering import LLAMACPP, container, engine, errors, pod, value_of

MODEL = LLAMACPP["model"]
PAIR = {"prefill": {}}
ADAPTER = {"name": "sql", "uri": "pvc://loras/sql.gguf"}
ADAPTED = {"model": MODEL | {"adapters": [ADAPTER]}}
OFFLOAD = {"kv": {"offload": {"cpu": "2Gi"}}}


def with_engine(**fields):
    return {"engine": {"type": "llamacpp", **fields}}


def with_adapter(**fields):
    return {"model": MODEL | {"adapters": [ADAPTER | fields]}}


@pytest.mark.parametrize(
    ("spec", "flag", "value"),
    [
        ({"decode": {"resources": {"requests": {"cpu": "2500m"}, "limits": {"cpu": 8}}}}, "--threads", "2"),
        ({"decode": {"resources": {"requests": {"cpu": "100m"}}}}, "--threads", "1"),
        ({}, "--n-gpu-layers", "auto"),
        ({"decode": {"args": ["-ngl", "20"]}}, "-ngl", "20"),
        ({"gpu": {"count": 2}}, "--split-mode", "layer"),
        ({"decode": {"parallelism": {"tensor": 2}}}, "--split-mode", "row"),
        (OFFLOAD, "--cache-ram", "2048"),
        (ADAPTED, "--lora-scaled", "/mnt/claims/loras/sql.gguf:0"),
        (ADAPTED, "--cache-ram", "0"),
        (with_engine(speculative={"method": "draft", "model": "hf://org/d"}), "--hf-repo-draft", "org/d"),
        (with_engine(speculative={"method": "mtp"}), "--spec-type", "draft-mtp"),
        (PAIR, "--ctx-checkpoints", "0"),
    ],
)
def test_a_field_gives_its_flag(spec, flag, value):
    rendered = engine(**LLAMACPP | spec)
    assert value_of(rendered, flag) == value
    assert not {"-ngl", "--n-gpu-layers"} <= set(rendered["args"])


def test_the_memory_request_covers_the_prompt_cache():
    assert engine(**LLAMACPP | OFFLOAD)["resources"]["requests"] == {"memory": "3072Mi"}


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_engine_and_sidecar_share_the_folder_of_slot_files(role):
    template = pod(role, **LLAMACPP | PAIR)
    server, sidecar = container(template, "engine"), container(template, "sidecar")
    assert value_of(server, "--slot-save-path") == SLOT_FOLDER
    assert value_of(sidecar, "--engine-option") == f"slot-dir={SLOT_FOLDER}"
    shared = {"name": "tandem-run", "mountPath": SLOT_FOLDER.rpartition("/")[0]}
    assert shared in server["volumeMounts"]
    assert shared in sidecar["volumeMounts"]


@pytest.mark.parametrize(
    ("spec", "path"),
    [
        ({"decode": {"parallelism": {"tensor": 2, "pipeline": 2}}}, "decode.parallelism.tensor"),
        (
            {"decode": {"parallelism": {"pipeline": 2}}, "gpu": {"vendor": "none"}},
            "decode.parallelism.pipeline",
        ),
        ({"decode": {"parallelism": {"tensor": 2}}, "gpu": {"count": 4}}, "gpu.count"),
        ({"decode": {"parallelism": {"data": 2}}}, "decode.parallelism.data"),
        ({"kv": {"offload": {"cpu": "1Gi", "disk": {"size": "1Gi"}}}}, "kv.offload.disk"),
        (
            OFFLOAD | {"decode": {"resources": {"limits": {"memory": "2Gi"}}}},
            "decode.resources.limits.memory",
        ),
        ({"decode": {"args": ["-cram", "1"]}}, "decode.args[0]"),
        (with_adapter(uri="hf://org/sql"), "model.adapters[0].uri"),
        (with_adapter(uri="pvc://loras/sql"), "model.adapters[0].uri"),
        (with_adapter(uri="pvc://loras/a,b.gguf"), "model.adapters[0].uri"),
        (with_adapter(name="a,b"), "model.adapters[0].name"),
        (ADAPTED | OFFLOAD, "kv.offload.cpu"),
        (ADAPTED | with_engine(args=["--lora", "b.gguf"]), "engine.args[0]"),
        (with_engine(speculative={"method": "medusa", "model": "hf://a/b"}), "engine.speculative.method"),
        (with_engine(speculative={"method": "ngram", "extra": {"a": 1}}), "engine.speculative.extra"),
        ({"prefill": {"batching": {"maxSequences": 2}}}, "prefill.batching.maxSequences"),
        (PAIR | {"kv": {"transfer": {"connector": "nixl"}}}, "kv.transfer.connector"),
        (PAIR | {"kv": {"transfer": {"lease": "1m"}}}, "kv.transfer.lease"),
        (PAIR | OFFLOAD, "kv.offload.cpu"),
        (PAIR | ADAPTED, "model.adapters"),
        (PAIR | with_engine(speculative={"method": "mtp"}), "engine.speculative"),
        (PAIR | with_engine(args=["-kvu"]), "engine.args[0]"),
        ({"prefill": {"args": ["-fa", "on"]}}, "prefill.args[0]"),
    ],
)
def test_what_llamacpp_cannot_honour_is_refused_by_its_path(spec, path):
    assert list(errors(**LLAMACPP | spec)) == [f"spec.{path}"]


def test_a_pair_may_have_what_suits_slot_files():
    stated = with_engine(args=["--no-kv-unified", "-fa", "on"], speculative={"method": "ngram"})
    assert not errors(**LLAMACPP | stated, prefill={"batching": {"maxSequences": 4}})
