"""What parallelism, GPUs, RDMA, gangs and the model's fields become."""

import json

import pytest

from tests.support.rendering import (
    accepted,
    as_started,
    children,
    container,
    engine,
    example,
    pod,
    pods_of,
    service,
    value_of,
    variables,
)

TWO_NODES = {"parallelism": {"tensor": 2, "nodes": 2}}


def of_kind(objects, kind):
    return [each for each in objects if each["kind"] == kind]


def model(**fields):
    return {"uri": "hf://org/model", **fields}


@pytest.mark.parametrize(
    ("name", "role", "gpus", "flags"),
    [
        ("uneven-rdma", "prefill", "2", {"--tensor-parallel-size": "2", "--max-num-batched-tokens": "32768"}),
        ("uneven-rdma", "decode", "4", {"--tensor-parallel-size": "4", "--quantization": "fp8"}),
        ("two-nodes", "decode", "8", {"--tensor-parallel-size": "8", "--pipeline-parallel-size": "2"}),
        ("wide-experts", "decode", "8", {"--data-parallel-size": "32", "--nnodes": "4"}),
    ],
)
def test_gpus_and_flags_follow_from_each_pools_parallelism(name, role, gpus, flags):
    rendered = engine(role, **example(name)["spec"])

    assert rendered["resources"]["limits"] == {"nvidia.com/gpu": gpus, "rdma/roce_gdr": "1"}
    assert rendered["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
    assert {flag: value_of(rendered, flag) for flag in flags} == flags
    assert ("--enable-expert-parallel" in rendered["args"]) == (name == "wide-experts")


@pytest.mark.parametrize(
    ("gpu", "image", "resource", "taints"),
    [
        ({}, "vllm-openai", "nvidia.com/gpu", []),
        ({"vendor": "amd"}, "vllm-openai-rocm", "amd.com/gpu", []),
        ({"vendor": "intel"}, "vllm-openai-xpu", "gpu.intel.com/i915", []),
        ({"resource": "nvidia.com/mig-1g.10gb"}, "vllm-openai", "nvidia.com/mig-1g.10gb", ["nvidia.com/gpu"]),
        ({"vendor": "none"}, "vllm-openai-cpu", None, []),
    ],
)
def test_a_vendor_gives_its_image_resource_and_toleration(gpu, image, resource, taints):
    template = pod(gpu=gpu, engine={"version": "0.33.0"})
    rendered, resources = container(template, "engine"), [resource] if resource else []

    assert rendered["image"] == f"vllm/{image}:v0.33.0"
    assert rendered.get("resources", {}).get("limits", {}) == dict.fromkeys(resources, "1")
    assert [each["key"] for each in template["spec"].get("tolerations", ())] == resources + taints


def test_a_product_selects_nodes_by_its_vendors_label():
    selector = pod(gpu={"vendor": "amd", "product": "MI300X"})["spec"]["nodeSelector"]
    assert selector == {"amd.com/gpu.product-name": "MI300X"}


@pytest.mark.parametrize(
    ("stated", "policy"), [({}, "ClusterFirstWithHostNet"), ({"dnsPolicy": "None"}, "None")]
)
def test_a_pod_on_the_hosts_network_keeps_the_clusters_dns(stated, policy):
    assert pod(podTemplate={"spec": {"hostNetwork": True, **stated}})["spec"]["dnsPolicy"] == policy


def test_each_pod_of_a_group_finds_its_own_leader_and_only_leaders_are_served():
    objects = children(service({"namespace": "ns"}, decode=TWO_NODES | {"replicas": 2}))
    pods = pods_of(of_kind(objects, "StatefulSet"))
    names = [each["metadata"]["name"] for each in pods]

    def selected(name):
        (found,) = (each for each in of_kind(objects, "Service") if each["metadata"]["name"] == name)
        wanted = found["spec"]["selector"].items()
        return [each["metadata"]["name"] for each in pods if wanted <= each["metadata"]["labels"].items()]

    for each in pods:
        group, _, rank = each["metadata"]["name"].rpartition("-")
        started = {"args": as_started(each)[0]}
        assert value_of(started, "--master-addr") == f"{group}-0.{group}.ns.svc"
        assert value_of(started, "--node-rank") == rank
        assert selected(group) == [f"{group}-0", f"{group}-1"]
    assert selected("qwen-decode") == selected("qwen-members") == names[::2]


def test_volcano_gets_a_pod_group_that_covers_each_replica():
    objects = children(accepted(example("wide-experts")))
    groups = {each["metadata"]["name"]: each["spec"] for each in of_kind(objects, "PodGroup")}

    assert len(groups) == 2
    for each in of_kind(objects, "StatefulSet"):
        name, nodes, template = each["metadata"]["name"], each["spec"]["replicas"], each["spec"]["template"]
        assert template["metadata"]["annotations"]["scheduling.k8s.io/group-name"] == name
        assert template["spec"]["schedulerName"] == "volcano"
        assert (groups[name]["minMember"], groups[name]["queue"]) == (nodes, "llm")
        assert groups[name]["minResources"]["nvidia.com/gpu"] == str(8 * nodes)


def test_a_hub_model_gets_its_revision_token_and_mirror():
    rendered = engine(
        model=model(revision="abc", tokenSecret={"name": "hf"}, mirror="https://hub.example.com/")
    )

    assert (rendered["args"][0], value_of(rendered, "--revision")) == ("org/model", "abc")
    assert variables(rendered)["HF_TOKEN"] == {"secretKeyRef": {"name": "hf", "key": "HF_TOKEN"}}
    assert variables(rendered)["HF_ENDPOINT"] == "https://hub.example.com"


@pytest.mark.parametrize(
    ("cache", "kept"),
    [({"claimName": "models"}, {"HF_HOME"}), ({"size": "9Gi"}, {"HF_HOME", "VLLM_CACHE_ROOT"})],
)
def test_a_shared_cache_holds_only_downloads(cache, kept):
    env = variables(engine(model=model(cache=cache)))

    assert {name for name, value in env.items() if str(value).startswith("/var/cache/tandem/")} == kept
    assert ("HF_MODULES_CACHE" in env) == ("claimName" in cache)  # else it would be under HF_HOME


def test_each_claim_is_one_volume_and_only_a_cache_is_writable():
    adapters = [{"name": "a", "uri": "pvc://models/a"}, {"name": "b", "uri": "pvc://more/b"}]
    template = pod(model=model(uri="pvc://models/base", adapters=adapters, cache={"claimName": "models"}))
    rendered = container(template, "engine")

    claims = [
        each["persistentVolumeClaim"]
        for each in template["spec"]["volumes"]
        if "persistentVolumeClaim" in each
    ]
    assert claims == [{"claimName": "models"}, {"claimName": "more", "readOnly": True}]
    read_only = {mount["mountPath"]: mount.get("readOnly", False) for mount in rendered["volumeMounts"]}
    assert read_only["/mnt/model"] and read_only["/mnt/claims/more"] and not read_only["/var/cache/tandem"]
    at = rendered["args"].index("--lora-modules")
    assert rendered["args"][at + 1 : at + 3] == ["a=/mnt/model/a", "b=/mnt/claims/more/b"]
    assert (rendered["args"][0], value_of(rendered, "--max-loras")) == ("/mnt/model/base", "2")


DRAFT = {"speculative": {"method": "draft", "model": "file:///draft", "tokens": 5}}


@pytest.mark.parametrize(
    ("version", "fields", "flag", "value"),
    [
        (
            "0.33.0",
            DRAFT,
            "--speculative-config",
            {"method": "draft_model", "model": "/draft", "num_speculative_tokens": 5},
        ),
        ("0.7.3", DRAFT, "--speculative-model", "/draft"),
        ("0.7.3", {"speculative": {"method": "ngram"}}, "--speculative-model", "[ngram]"),
        ("0.11.0", {"structuredOutput": "guidance"}, "--structured-outputs-config", {"backend": "guidance"}),
        ("0.10.2", {"structuredOutput": "guidance"}, "--guided-decoding-backend", "guidance"),
    ],
)
def test_speculation_and_structured_output_use_their_versions_flags(version, fields, flag, value):
    text = value_of(engine(engine={"version": version, **fields}), flag)
    assert (json.loads(text) if isinstance(value, dict) else text) == value


@pytest.mark.parametrize(
    ("version", "flag", "value"), [("0.33.0", "--runner", "pooling"), ("0.9.2", "--task", "embed")]
)
def test_an_embedding_model_is_started_and_probed_as_one(version, flag, value):
    template = pod(model=model(task="embed"), engine={"version": version})

    assert value_of(container(template, "engine"), flag) == value
    assert value_of(container(template, "sidecar"), "--task") == "embed"
