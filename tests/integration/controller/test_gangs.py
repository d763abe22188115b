"""What the operator makes for Volcano and Kueue. Their APIs are served here, but no scheduler runs."""

from sandbox.process import wait_until
from tests.support.rendering import manifest
from tests.support.status import wait_reason
from tests.support.volcano import serve_api

POOL = {"replicas": 2, "parallelism": {"tensor": 2, "nodes": 2}}


def wait_count(op, name, kind, count):
    wait_until(lambda: len(op.children(name, kind, role="decode")) == count, f"{count} {kind}")
    return op.children(name, kind, role="decode")


def test_a_missing_gang_scheduler_is_named_and_used_once_it_is_installed(op, name):
    op.kubectl.apply(manifest({"name": name}, decode=POOL, scheduling={"gang": "kueue", "queue": "llm"}))

    assert "Kueue is not installed" in wait_reason(op.kubectl, name, "Stalled", "MissingIntegration")
    assert op.children(name, "statefulsets") == []

    serve_api(op.kubectl, "kueue.x-k8s.io", "LocalQueue", {})

    for each in (*wait_count(op, name, "statefulsets", 2), *wait_count(op, name, "pods", 4)):
        assert each["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "llm"
    wait_until(lambda: not op.kubectl.condition(name, "Stalled"), "the stall to end")


def test_a_pod_group_comes_and_goes_with_its_replica(pod_groups, op, name):
    op.kubectl.apply(manifest({"name": name}, decode=POOL, scheduling={"gang": "volcano", "queue": "llm"}))

    groups = [each["metadata"]["name"] for each in wait_count(op, name, "podgroups", 2)]
    pods = wait_count(op, name, "pods", 4)
    joined = [pod["metadata"]["annotations"]["scheduling.k8s.io/group-name"] for pod in pods]
    assert joined == sorted(groups * 2)

    op.kubectl.patch("tdm", name, {"spec": {"decode": {"replicas": 1}}})

    (left,) = wait_count(op, name, "podgroups", 1)
    assert [each["metadata"]["name"] for each in wait_count(op, name, "statefulsets", 1)] == [
        left["metadata"]["name"]
    ]
