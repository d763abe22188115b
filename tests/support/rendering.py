"""Small InferenceServices for tests, and short ways into what they render."""

import re
from pathlib import Path

import yaml

from tandem.api import names
from tandem.render.image import TandemImage
from tandem.render.pool import controller_revision, freeze, workloads
from tandem.render.shared import shared
from tandem.validate.check import check

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((ROOT / "examples").glob("*.yaml"))
IMAGE = TandemImage("example.com/tandem:1")
LLAMACPP = {"engine": {"type": "llamacpp"}, "model": {"uri": "file:///models/m.gguf"}}
AWKWARD = [
    "no",
    "0123",
    "1e5",
    "null",
    "'\"",
    "a: b #c",
    "😀",
    "$(HOME)",
    "$$",
    "{{ 1 }}",
    "\x85\u2028\x7f\\",
]
# Every field of the first release that shapes an engine pod. Its hashes are pinned, so it must not change.
FULL = {
    "model": {
        "uri": "hf://org/model",
        "revision": "abc",
        "name": "m",
        "tokenSecret": {"name": "hf"},
        "maxLength": 8192,
        "dtype": "bfloat16",
        "trustRemoteCode": True,
    },
    "engine": {
        "version": "0.35.0",
        "image": "example.com/vllm:x",
        "command": ["serve"],
        "args": ["--seed", "1"],
        "env": [{"name": "A", "value": "é"}],
        "envFrom": [{"secretRef": {"name": "s"}}],
    },
    "kv": {
        "dtype": "fp8",
        "blockSize": 64,
        "prefixCaching": False,
        "transfer": {"lease": "1m", "extra": {"a": 1}},
    },
    "gpu": {"vendor": "amd", "memoryFraction": 0.9},
    "imagePullSecrets": [{"name": "pull"}],
    "podTemplate": {"spec": {"volumes": [{"name": "v", "emptyDir": {}}]}},
    "expose": {"apiKeySecret": {"name": "keys"}},
    "prefill": {"gpu": {"count": 2, "resource": "example.com/gpu"}, "args": ["--seed", "2"]},
    "decode": {
        "resources": {"requests": {"cpu": "500m"}, "limits": {"memory": "8Gi"}},
        "sharedMemory": "2Gi",
        "batching": {"maxSequences": 8, "maxTokens": 512, "chunkedPrefill": True},
        "env": [{"name": "B", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}],
        "podTemplate": {"metadata": {"labels": {"a": "b"}}},
    },
}


def manifest(metadata=None, **spec):
    return {
        "apiVersion": names.API_VERSION,
        "kind": names.KIND,
        "metadata": {"name": "qwen", **(metadata or {})},
        "spec": {"model": {"uri": "hf://org/model"}, **spec},
    }


def accepted(raw):
    checked = check(raw)
    assert checked.service, [str(fault) for fault in checked.errors]
    return checked.service


def service(metadata=None, **spec):
    return accepted(manifest(metadata, **spec))


def errors(**spec):
    return {fault.path: fault for fault in check(manifest(**spec)).errors}


def children(subject, image=IMAGE):
    objects = shared(subject, image)
    for role in subject.roles:
        frozen = freeze(subject, role, image)
        objects += [controller_revision(frozen), *workloads(frozen, subject.pool(role).replicas)]
    return objects


def pod(role="decode", **spec):
    *_, workload = workloads(freeze(service(**spec), role, IMAGE), 1)
    return workload["spec"]["template"]


def container(template, name):
    spec = template["spec"]
    return next(each for each in spec["containers"] + spec.get("initContainers", []) if each["name"] == name)


def engine(role="decode", **spec):
    return container(pod(role, **spec), "engine")


def value_of(each, flag):
    assert each["args"].count(flag) == 1, each["args"]
    return each["args"][each["args"].index(flag) + 1]


def variables(each):
    return {entry["name"]: entry.get("value", entry.get("valueFrom")) for entry in each["env"]}


def as_the_kubelet_expands(text, defined):
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[0] == "$$" else defined.get(m[1], m[0]), text)


def pods_of(objects):
    """The pods that workloads become: one of a Deployment, and each of a StatefulSet."""
    pods = []
    for each in objects:
        name = each["metadata"]["name"]
        if each["kind"] == "Deployment":
            pods.append(_pod_of(each, name, {}, {}))
        for rank in range(each["spec"]["replicas"]) if each["kind"] == "StatefulSet" else ():
            labels = {names.RANK_LABEL: str(rank), "controller-revision-hash": f"{name}-{'0' * 10}"}
            pods.append(_pod_of(each, f"{name}-{rank}", labels, {"hostname": f"{name}-{rank}"}))
    return pods


def _pod_of(workload, name, labels, spec):
    template = workload["spec"]["template"]
    metadata = template["metadata"] | {"name": name, "labels": template["metadata"]["labels"] | labels}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"] | spec}


def as_started(template, name="engine"):
    """The arguments and variables of a container's process, once the kubelet has expanded them."""
    each, env = container(template, name), {}
    fields = {f"metadata.labels['{key}']": value for key, value in template["metadata"]["labels"].items()}
    for entry in each["env"]:
        path = entry.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
        env[entry["name"]] = fields.get(path) or as_the_kubelet_expands(entry.get("value", ""), env)
    return [as_the_kubelet_expands(word, env) for word in each["args"]], env


def example(name):
    return yaml.safe_load((ROOT / f"examples/{name}.yaml").read_text())


def restricted_recipe():
    """The fields of `spec` that the docs give for the restricted Pod Security profile."""
    page = (ROOT / "docs/reference/resource.md").read_text()
    return yaml.safe_load(re.search(r"```yaml\n(podTemplate:.*?)```", page, re.DOTALL)[1])
