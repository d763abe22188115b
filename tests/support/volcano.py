"""Volcano's PodGroup API with the fields that Tandem writes, and no scheduler behind it."""

import pytest

from tandem.api.base import SUBDOMAIN

_GROUP = "scheduling.volcano.sh"
_FIELDS = {
    "minMember": {"type": "integer"},
    "minResources": {"type": "object", "additionalProperties": {"x-kubernetes-int-or-string": True}},
    "queue": {"type": "string", "pattern": f"^{SUBDOMAIN}$"},
    "priorityClassName": {"type": "string"},
}
_SCHEMA = {"type": "object", "properties": {"spec": {"type": "object", "properties": _FIELDS}}}
_DEFINITION = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": f"podgroups.{_GROUP}"},
    "spec": {
        "group": _GROUP,
        "scope": "Namespaced",
        "names": {"kind": "PodGroup", "plural": "podgroups", "singular": "podgroup"},
        "versions": [
            {"name": "v1beta1", "served": True, "storage": True, "schema": {"openAPIV3Schema": _SCHEMA}}
        ],
    },
}


@pytest.fixture(scope="session")
def pod_groups(api_server, test_run):
    """The loopback API server serves PodGroups, for the rest of the run."""

    def install():
        api_server.kubectl.apply(_DEFINITION)
        api_server.kubectl("wait", "--for=condition=Established", f"crd/podgroups.{_GROUP}")

    test_run.once("PodGroup API", install)
