"""`tandem import` on a Deployment as `kubectl get` prints it."""

import pytest

from tandem.importing.convert import from_object


def deployment(image, **pod):
    containers = [
        {"name": "main", "image": image, "command": ["vllm", "serve", "org/model"]},
        {"name": "logs", "image": "example.com/logs:1"},
    ]
    template = {"metadata": {"labels": {"app": "a"}}, "spec": {"containers": containers, **pod}}
    spec = {"replicas": 0, "selector": {"matchLabels": {"app": "a"}}, "template": template}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "a"}, "spec": spec}


@pytest.mark.parametrize("image", ["vllm/vllm-openai:v0.33.0", "vllm/vllm-openai:latest", "host:5000/vllm"])
def test_what_kubernetes_filled_in_is_neither_carried_over_nor_listed(kubectl, image):
    kubectl.apply(deployment(image))

    stored, written = from_object(kubectl.get("deployment", "a")), from_object(deployment(image))

    assert (stored.manifest["spec"], stored.notes) == (written.manifest["spec"], written.notes)


def test_a_value_other_than_the_default_is_carried_over_or_listed(kubectl):
    kubectl.apply(
        deployment("vllm/vllm-openai:v0.33.0", schedulerName="own", terminationGracePeriodSeconds=9)
    )

    imported = from_object(kubectl.get("deployment", "a"))

    assert imported.manifest["spec"]["podTemplate"]["spec"]["schedulerName"] == "own"
    assert any("terminationGracePeriodSeconds" in note for note in imported.notes)
