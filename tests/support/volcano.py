"""Volcano's PodGroup API with the fields that Tandem writes, and no scheduler behind it."""

import pytest

from tandem.api.base import SUBDOMAIN

_FIELDS = {
    "minMember": {"type": "integer"},
    "minResources": {"type": "object", "additionalProperties": {"x-kubernetes-int-or-string": True}},
    "queue": {"type": "string", "pattern": f"^{SUBDOMAIN}$"},
    "priorityClassName": {"type": "string"},
}


def serve_api(kubectl, group, kind, fields):
    """Makes the API server serve another project's kind, as v1beta1."""
    schema = {"type": "object", "properties": {"spec": {"type": "object", "properties": fields}}}
    version = {"name": "v1beta1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    names = {"kind": kind, "plural": f"{kind.lower()}s", "singular": kind.lower()}
    name = f"{names['plural']}.{group}"
    kubectl.apply(
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": name},
            "spec": {"group": group, "scope": "Namespaced", "names": names, "versions": [version]},
        }
    )
    kubectl.wait_crd(name)


@pytest.fixture(scope="session")
def pod_groups(api_server, test_run):
    """The loopback API server serves PodGroups, for the rest of the run."""
    test_run.once(
        "PodGroup API", lambda: serve_api(api_server.kubectl, "scheduling.volcano.sh", "PodGroup", _FIELDS)
    )
