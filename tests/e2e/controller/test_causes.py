"""Status says why pods do not run, in words that lead to the fix.

The sandbox enforces no memory limit, so OOMKilled is in the integration tests.
"""

import pytest

from tests.support import specs
from tests.support.cluster import fresh_namespace
from tests.support.status import wait_event, wait_reason

NEVER_PULL = {"spec": {"containers": [{"name": "engine", "imagePullPolicy": "Never"}]}}
CAUSES = {
    "no-gpu": (
        {"gpu": {"vendor": "nvidia", "resource": "example.com/absent"}},
        "Unschedulable",
        ["Insufficient example.com/absent", "add capacity"],
    ),
    "no-image": (
        {"engine": {"image": "localhost/absent:1"}, "podTemplate": NEVER_PULL},
        "ImagePull",
        ["localhost/absent:1", "spec.engine.image"],
    ),
    "no-token": ({"model": {"tokenSecret": {"name": "hf"}}}, "MissingSecret", ['secret "hf" not found']),
    "no-keys": ({"expose": {"apiKeySecret": {"name": "keys"}}}, "MissingSecret", ['secret "keys" not found']),
    "no-claim": ({"model": {"uri": "pvc://weights/m"}}, "MissingClaim", ['"weights" not found', "create it"]),
    "bad-flag": (
        {"engine": {"args": ["--no-such-flag"]}},
        "CrashLoop",
        ["unrecognized arguments: --no-such-flag", "kubectl logs"],
    ),
}


def lone_engine(name, **spec):
    return specs.simulated(name, prefill=None, **spec)


@pytest.fixture(scope="module")
def broken(cluster, operator):
    with fresh_namespace(cluster, "causes") as namespace:
        namespace.apply(
            *(lone_engine(name, router={"replicas": 0}, **spec) for name, (spec, _, _) in CAUSES.items())
        )
        yield namespace


@pytest.mark.parametrize("name", CAUSES)
def test_a_pod_that_cannot_run_is_named_with_the_cause(broken, name):
    _, reason, words = CAUSES[name]

    message = wait_reason(broken, name, "Stalled", reason)

    assert message.startswith(f"{name}-decode-")
    assert [word for word in words if word not in message] == [], message
    assert wait_event(broken, name, reason)["type"] == "Warning"
    assert not broken.condition(name, "Reconciling")


def test_the_service_starts_by_itself_once_the_missing_secret_is_there(broken):
    wait_reason(broken, "no-token", "Stalled", "MissingSecret")

    broken("create", "secret", "generic", "hf", "--from-literal=HF_TOKEN=unused")

    broken.wait_condition("no-token", "Ready")
    assert not broken.condition("no-token", "Stalled")


def test_pods_refused_by_a_quota_are_reported(namespace):
    namespace("create", "quota", "none", "--hard=pods=0")
    namespace.apply(lone_engine("over"))

    message = wait_reason(namespace, "over", "Stalled", "QuotaExceeded")

    assert "ResourceQuota" in message
    assert "quota: none" in message


def test_pods_refused_by_pod_security_are_reported(namespace):
    namespace("label", "namespace", namespace.namespace, "pod-security.kubernetes.io/enforce=restricted")
    namespace.apply(lone_engine("root"))

    message = wait_reason(namespace, "root", "Stalled", "PodSecurity")

    assert 'container "engine"' in message
    assert "spec.decode.podTemplate" in message
    assert "sidecar" not in message
    assert "root-router" not in message
