import argparse
import dataclasses
import importlib
import json
from itertools import pairwise

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem import state
from tandem.api import crd, names, reference
from tandem.bundle import folder
from tandem.engines.catalog import ENGINES
from tandem.engines.interface import Launch
from tandem.kube.ownership import with_owner_and_hash
from tandem.proxy.sidecar.drain import BEGINS_WITHIN
from tandem.render import pool
from tandem.render.image import TandemImage
from tandem.render.shared import shared
from tandem.render.text import literal
from tests.support.rendering import (
    AWKWARD,
    FULL,
    IMAGE,
    LLAMACPP,
    ROOT,
    as_the_kubelet_expands,
    children,
    container,
    engine,
    pod,
    service,
    value_of,
    variables,
)

CPU = {"gpu": {"vendor": "none"}}


def by_name(objects):
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def test_the_committed_crd_is_current():
    text = (folder("crds") / "inferenceservices.serving.tandem.dev.yaml").read_text()
    assert text == crd.text(), "run: make generate"
    assert len(text.encode()) < 100_000


def test_the_reference_page_is_current():
    page = (ROOT / "docs/reference/resource.md").read_text()
    assert page == reference.refreshed(page), "run: python -m tandem.api.reference docs/reference/resource.md"


def test_every_child_and_pod_is_labelled_and_every_child_is_owned():
    owned = service({"uid": "u-1", "namespace": "llm"}, prefill={})
    objects = [with_owner_and_hash(each, owned) for each in children(owned)]
    pods = [each["spec"]["template"] for each in objects if each["kind"] == "Deployment"]
    assert len(pods) == 3
    for each in objects + pods:
        assert (
            each["metadata"]["labels"].items()
            >= {names.MANAGED_BY: "tandem", names.SERVICE_LABEL: "qwen"}.items()
        )
    for each in objects:
        (owner,) = each["metadata"]["ownerReferences"]
        assert (owner["uid"], owner["controller"], each["metadata"]["namespace"]) == ("u-1", True, "llm")
    assert not any("ownerReferences" in each["metadata"] for each in children(service()))


def test_each_service_selects_its_own_pods():
    objects = children(service(prefill={}))
    pods = [
        each["spec"]["template"]["metadata"]["labels"] for each in objects if each["kind"] == "Deployment"
    ]
    selected = {
        each["metadata"]["name"]: {
            labels[names.ROLE_LABEL] for labels in pods if labels.items() >= each["spec"]["selector"].items()
        }
        for each in objects
        if each["kind"] == "Service"
    }
    assert selected == {
        "qwen": {"router"},
        "qwen-members": {"prefill", "decode"},
        "qwen-prefill": {"prefill"},
        "qwen-decode": {"decode"},
    }


def test_a_removed_prefill_pool_keeps_its_service_only_on_request():
    assert ("Service", "qwen-prefill") not in by_name(shared(service(), IMAGE))
    assert ("Service", "qwen-prefill") in by_name(shared(service(), IMAGE, names.ROLES))


def test_the_network_policy_opens_only_the_sidecars_ports_to_other_pods():
    anyone, own = by_name(shared(service(), IMAGE))["NetworkPolicy", "qwen-engines"]["spec"]["ingress"]
    assert anyone == {"ports": [{"port": port, "protocol": "TCP"} for port in (8000, 8001)]}
    assert own == {"from": [{"podSelector": {"matchLabels": {names.SERVICE_LABEL: "qwen"}}}]}
    assert "NetworkPolicy" not in [
        each["kind"] for each in shared(service(expose={"networkPolicy": False}), IMAGE)
    ]


@pytest.mark.parametrize("parallelism", [{}, {"tensor": 2, "nodes": 2}])
def test_a_pod_outlives_its_drain_and_its_sidecar_outlives_its_engine(parallelism):
    template = pod(health={"drainTimeout": "1h"}, decode={"parallelism": parallelism})
    sidecar, hook = container(template, "sidecar"), container(template, "engine")["lifecycle"]["preStop"]

    # A worker's hook waits twice that long beyond the drain.
    assert template["spec"]["terminationGracePeriodSeconds"] > 3600 + 2 * BEGINS_WITHIN
    assert sidecar["lifecycle"]["preStop"]["exec"]["command"][:2] == ["tandem", "drain"]
    assert hook == {"httpGet": {"path": "/drained", "port": state.ADMIN_PORT}}
    assert sidecar in template["spec"]["initContainers"] and sidecar["restartPolicy"] == "Always"


def test_turning_resume_off_changes_nothing_but_the_settings():
    on, off = (by_name(shared(service(router=router), IMAGE)) for router in ({}, {"resume": False}))

    (changed,) = (key for key in on if on[key] != off[key])

    texts = (each[changed]["data"]["settings.json"].encode() for each in (on, off))
    assert [state.read_settings(text).resume for text in texts] == [True, False]


@pytest.mark.parametrize(("spec", "grace"), [({}, 3630), ({"router": {"requestTimeout": "2m"}}, 150)])
def test_a_router_may_take_as_long_to_stop_as_a_request_may_take(spec, grace):
    router = by_name(shared(service(**spec), IMAGE))["Deployment", "qwen-router"]
    assert router["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] == grace


def test_settings_carry_what_is_read_live():
    def read(**spec):
        data = by_name(shared(service(**spec), IMAGE))["ConfigMap", "qwen-settings"]["data"]
        return msgspec.json.decode(data["settings.json"], type=state.Settings)

    assert read() == state.Settings(model="org/model")
    assert read(
        health={"startupTimeout": "1h30m", "stallTimeout": "500ms", "restartAfter": 0, "drainTimeout": 9},
        router={"policy": "leastLoad", "requestTimeout": "2m", "maxRequestSize": "1M"},
        kv={"transfer": {"minPromptTokens": 7}},
        prefill={"batching": {"maxQueue": 1}},
        decode={"batching": {"maxQueue": 2}},
    ) == state.Settings(
        1,
        5400,
        0.5,
        0,
        9,
        120,
        10**6,
        "leastLoad",
        7,
        prefill=state.PoolSettings(1),
        decode=state.PoolSettings(2),
        model="org/model",
    )


def test_a_frozen_pool_needs_no_template_and_survives_json(monkeypatch):
    frozen = pool.freeze(service(), "decode", IMAGE)
    expected = list(pool.workloads(frozen, 3))
    stored = json.loads(json.dumps(pool.controller_revision(frozen)))["data"]
    monkeypatch.setattr("tandem.render.template._environment", None)
    assert list(pool.workloads(pool.FrozenPool(stored), 3)) == expected
    assert expected[0]["spec"]["replicas"] == 3
    assert "replicas" not in frozen.data["deployment"]["spec"]
    with pytest.raises(pool.UnknownFormat):
        pool.FrozenPool(stored | {"format": 2})


def test_long_names_stay_distinct_and_keep_the_revision():
    first, second = (names.workload("a" * 54 + last, "prefill", "12345678") for last in "bc")
    assert first != second
    assert first.endswith("-prefill-12345678")
    assert len(first) <= 46


def test_one_transfer_block_sets_up_both_engines_and_sidecars():
    spec = {"prefill": {}, "kv": {"transfer": {"lease": "1m", "extra": {"backends": ["UCX"]}}}}
    prefill, decode = (
        json.loads(value_of(engine(role, **spec), "--kv-transfer-config")) for role in names.ROLES
    )
    common = {
        "kv_connector": "NixlConnector",
        "kv_connector_extra_config": {"backends": ["UCX"], "kv_lease_duration": 60},
    }
    assert prefill == common | {"kv_role": "kv_producer"}
    assert decode == common | {"kv_role": "kv_consumer", "kv_load_failure_policy": "fail"}
    address = variables(engine("prefill", **spec))["VLLM_NIXL_SIDE_CHANNEL_HOST"]
    assert address == {"fieldRef": {"fieldPath": "status.podIP"}}
    first, second = (container(pod(role, **spec), "sidecar") for role in names.ROLES)
    assert value_of(first, "--lease") == value_of(second, "--lease") == "60s"
    assert value_of(first, "--kv-key") == value_of(second, "--kv-key")
    assert value_of(second, "--prefill-service") == "qwen-prefill.default.svc"
    assert "--prefill-service" not in first["args"]
    assert "--kv-transfer-config" not in engine()["args"]


def test_typed_fields_become_vllm_flags():
    model = {"uri": "pvc://claim/a/b", "maxLength": 99, "dtype": "half", "trustRemoteCode": True}
    template = pod(
        model=model,
        kv={"dtype": "fp8", "blockSize": 32, "prefixCaching": False},
        gpu={"memoryFraction": 0.5},
        decode={"batching": {"maxSequences": 2, "maxTokens": 64, "chunkedPrefill": True}},
    )
    assert " ".join(container(template, "engine")["args"]).startswith(
        "/mnt/model/a/b --host 127.0.0.1 --port 8200 --served-model-name qwen --max-model-len 99 --dtype half"
        " --trust-remote-code --kv-cache-dtype fp8 --block-size 32 --no-enable-prefix-caching"
        " --gpu-memory-utilization 0.5 --max-num-seqs 2 --max-num-batched-tokens 64 --enable-chunked-prefill"
    )
    claims = [
        each["persistentVolumeClaim"]
        for each in template["spec"]["volumes"]
        if "persistentVolumeClaim" in each
    ]
    assert claims == [{"claimName": "claim", "readOnly": True}]
    assert value_of(container(template, "sidecar"), "--max-sequences") == "2"


def test_vllm_on_a_cpu_is_bounded_unless_the_user_says_otherwise():
    default = engine(**CPU, prefill={})
    assert default["image"] == "vllm/vllm-openai-cpu:v0.33.0"
    assert "resources" not in default
    assert value_of(default, "--kv-cache-memory-bytes") == str(1 << 30)
    assert json.loads(value_of(default, "--kv-transfer-config"))["kv_buffer_device"] == "cpu"
    own = engine(**CPU, decode={"args": ["--kv_cache_memory_bytes=5", "--no-enforce-eager"]})["args"]
    assert not {"--kv-cache-memory-bytes", str(1 << 30), "--enforce-eager"} & set(own)


def test_llamacpp_gets_a_context_for_every_slot():
    model = {"uri": "pvc://claim/dir", "file": "m.gguf", "maxLength": 1024}
    decode = {"batching": {"maxSequences": 3}, "resources": {"limits": {"cpu": "2500m", "memory": "2Gi"}}}
    rendered = engine(**LLAMACPP | CPU | {"model": model}, decode=decode)
    assert "command" not in rendered
    assert " ".join(rendered["args"]) == (
        "--model /mnt/model/dir/m.gguf --host 127.0.0.1 --port 8200 --alias qwen --metrics --parallel 3"
        " --ctx-size 3072 --batch-size 128 --cache-ram 512 --threads-http 267 --threads 2"
    )


def test_a_pools_settings_win_key_by_key():
    rendered = engine(
        engine={
            "args": ["--seed", "1", "--logits-processors", "a", "b", "--max-logprobs", "-1"],
            "env": [{"name": "A", "value": "1"}, {"name": "VLLM_HOST_IP", "value": "mine"}],
        },
        gpu={"vendor": "amd", "count": 2, "memoryFraction": 0.5},
        decode={"args": ["--logits_processors=c"], "env": [{"name": "A", "value": "2"}], "gpu": {"count": 1}},
    )
    assert rendered["args"][-5:] == ["--seed", "1", "--max-logprobs", "-1", "--logits_processors=c"]
    wanted = {"VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "75", "A": "2", "VLLM_HOST_IP": "mine"}
    assert variables(rendered).items() >= wanted.items()
    assert len(rendered["env"]) == len(variables(rendered))
    assert rendered["resources"] == {"limits": {"amd.com/gpu": "1"}}
    assert value_of(rendered, "--gpu-memory-utilization") == "0.5"


def test_pod_templates_merge_in_order_and_the_gpus_taint_stays_tolerated():
    sidecar = {"name": "sidecar", "resources": {"limits": {"cpu": 1}}}
    template = pod(
        podTemplate={"spec": {"nodeSelector": {"a": "1", "b": "1"}, "containers": [sidecar]}},
        decode={"podTemplate": {"spec": {"nodeSelector": {"b": "2"}, "tolerations": [{"key": "spot"}]}}},
    )
    assert template["spec"]["nodeSelector"] == {"a": "1", "b": "2"}
    assert [each["key"] for each in template["spec"]["tolerations"]] == ["spot", "nvidia.com/gpu"]
    assert [each["name"] for each in template["spec"]["containers"]] == ["engine"]
    assert container(template, "sidecar")["resources"].keys() == {"requests", "limits"}


def test_secrets_are_referred_to_and_api_keys_never_reach_the_engine():
    subject = service(
        model={"uri": "hf://org/model", "tokenSecret": {"name": "hf"}},
        expose={"apiKeySecret": {"name": "keys", "key": "k"}},
        imagePullSecrets=[{"name": "a"}],
    )
    objects = children(subject, TandemImage("t:1", "Always", ("a", "b")))
    router, decode = (each["spec"]["template"] for each in objects if each["kind"] == "Deployment")
    for template, name in ((router, "router"), (decode, "sidecar")):
        proxy = container(template, name)
        (volume,) = (each for each in template["spec"]["volumes"] if "secret" in each)
        (mount,) = (each for each in proxy["volumeMounts"] if each["name"] == volume["name"])
        assert volume["secret"] == {"secretName": "keys", "items": [{"key": "k", "path": "api-keys"}]}
        assert value_of(proxy, "--api-keys") == f"{mount['mountPath']}/api-keys"
        assert proxy["imagePullPolicy"] == "Always"
        assert template["spec"]["imagePullSecrets"] == [{"name": "a"}, {"name": "b"}]
    rendered = container(decode, "engine")
    assert volume["name"] not in [each["name"] for each in rendered["volumeMounts"]]
    assert variables(rendered)["HF_TOKEN"] == {"secretKeyRef": {"name": "hf", "key": "HF_TOKEN"}}


def test_an_engines_files_and_address_reach_its_pod(monkeypatch):
    launch = Launch(command=(), args=("--x",), files={"options.yaml": "a: no\n"}, port=9000)
    monkeypatch.setitem(ENGINES, "vllm", dataclasses.replace(ENGINES["vllm"], launch=lambda *_: launch))
    template = pod()
    (volume,) = (each["downwardAPI"] for each in template["spec"]["volumes"] if "downwardAPI" in each)
    source = {"fieldPath": "metadata.annotations['file.tandem.dev/options.yaml']"}
    assert volume == {"items": [{"path": "options.yaml", "fieldRef": source}]}
    assert template["metadata"]["annotations"]["file.tandem.dev/options.yaml"] == "a: no\n"
    assert value_of(container(template, "sidecar"), "--upstream") == "127.0.0.1:9000"


@pytest.mark.parametrize("text", AWKWARD)
def test_awkward_text_arrives_unchanged(text):
    rendered = engine(
        model={"uri": "hf://org/model", "name": text},
        decode={"args": ["--chat-template", text], "env": [{"name": "A", "value": text}]},
    )
    sent = [value_of(rendered, "--served-model-name"), rendered["args"][-1], variables(rendered)["A"]]
    assert [as_the_kubelet_expands(each, {"HOME": "/root"}) for each in sent] == [text] * 3
    front = by_name(shared(service(expose={"annotations": {"a": text}}), IMAGE))["Service", "qwen"]
    assert front["metadata"]["annotations"] == {"a": text}


@settings(derandomize=True, deadline=None, database=None)
@given(st.text("$()A", max_size=12))
def test_escaping_undoes_the_kubelets_expansion(text):
    assert as_the_kubelet_expands(literal(text), {"A": "expanded"}) == text


def test_a_variable_may_refer_to_an_earlier_one():
    env = [{"name": "A", "value": "1"}, {"name": "B", "value": "$(A) $(VLLM_HOST_IP)"}]
    value = variables(engine(engine={"env": env}))["B"]
    assert as_the_kubelet_expands(value, {"A": "1", "VLLM_HOST_IP": "ip"}) == "1 $(VLLM_HOST_IP)"


@pytest.mark.parametrize("spec", [FULL, LLAMACPP])
def test_routers_and_sidecars_accept_their_command_lines(spec):
    objects = children(service({"uid": "u-1"}, **spec))
    for deployment in (each for each in objects if each["kind"] == "Deployment"):
        template = deployment["spec"]["template"]["spec"]
        proxy = template.get("initContainers", template["containers"])[0]
        parser = argparse.ArgumentParser(allow_abbrev=False)
        importlib.import_module(f"tandem.cli.{proxy['command'][1]}").configure(parser)
        assert parser.parse_args(proxy["args"]).service_uid == "u-1"


@pytest.mark.parametrize("version", ["0.33.0", "0.35.0"])
def test_vllm_has_every_flag_that_is_rendered(version):
    known = set((ROOT / f"sandbox/simulator/vllm/flags/{version}.txt").read_text().split())
    common = {"engine": {"version": version}, "kv": {"prefixCaching": True}}
    words = (
        engine(**FULL | common | {"kv": FULL["kv"] | common["kv"]})["args"] + engine(**CPU, **common)["args"]
    )
    flags = {word for word in words if word.startswith("--")}
    assert len(flags) > 15
    assert flags <= known


@pytest.mark.parametrize(
    ("spec", "args", "told"),
    [
        ({}, [], None),
        ({"prefill": {}}, [], "refuse"),
        ({"kv": {"offload": {"cpu": "4Gi"}}}, [], "refuse"),
        ({"prefill": {}}, ["--enable_mm_embeds"], "allow"),
        ({"prefill": {}}, ["--no-enable-mm-embeds"], "refuse"),
    ],
)
def test_a_kv_role_does_not_open_raw_embeddings_to_clients(spec, args, told):
    words = container(pod(engine={"args": args}, **spec), "sidecar")["args"]

    assert dict(pairwise(words)).get("--raw-embeddings") == told
