"""What is in deploy/ and examples/gitops/."""

import yaml

from sandbox import manifest as plain
from sandbox.process import CHECKOUT, wait_until
from tandem import __version__
from tandem.api import names
from tests.support import argocd
from tests.support.rendering import accepted, as_started, container, manifest

EXAMPLES = CHECKOUT / "examples/gitops"


def test_the_plain_manifest_is_the_charts():
    is_fresh = (CHECKOUT / "deploy/tandem.yaml").read_text() == plain.text()

    assert is_fresh, "run `make generate`"


def test_kustomize_sets_the_image_of_the_operator_and_of_the_pods_that_it_makes(kubectl):
    built = kubectl("kustomize", EXAMPLES / "operator")

    (pod,) = (each["spec"]["template"] for each in yaml.safe_load_all(built) if each["kind"] == "Deployment")
    assert container(pod, "operator")["image"] == f"registry.example.com/tandem:{__version__}"
    assert f"--image=registry.example.com/tandem:{__version__}" in as_started(pod, "operator")[0]
    assert plain.PLACEHOLDER not in built


def test_the_overlay_is_a_valid_service_and_flux_names_both_folders(kubectl):
    service = accepted(yaml.safe_load(kubectl("kustomize", EXAMPLES / "production")))

    assert (service.namespace, service.spec.decode.replicas, service.spec.prefill.replicas) == ("llm", 4, 1)
    _, *flux = yaml.safe_load_all((EXAMPLES / "flux.yaml").read_text())
    assert [CHECKOUT / each["spec"]["path"] for each in flux] == [
        EXAMPLES / "operator",
        EXAMPLES / "production",
    ]


def test_the_patch_adds_the_health_script_and_keeps_argo_cds_other_settings(kubectl):
    kubectl("create", "configmap", "argocd-cm", "--from-literal=url=kept")

    kubectl("patch", "configmap", "argocd-cm", "--patch-file", argocd.PATCH)

    for_endpoints = argocd.KEY.replace(names.KIND, names.ENDPOINT_KIND)
    assert kubectl.get("configmap", "argocd-cm")["data"].keys() == {"url", argocd.KEY, for_endpoints}


def test_a_service_that_no_operator_has_seen_is_progressing(kubectl):
    kubectl.apply(manifest())

    assert argocd.health(kubectl.get("tdm", "qwen")) == (
        "Progressing",
        "the operator has not seen this spec yet",
    )


def test_a_paused_service_is_suspended(op, name):
    op.kubectl.apply(manifest({"name": name}, paused=True))

    wait_until(lambda: argocd.health(op.kubectl.get("tdm", name))[0] == "Suspended", "Suspended")
