"""The chart, on an API server of its own: it installs the CRD."""

import pytest
import yaml

from sandbox.cluster.control_plane import ApiServer
from sandbox.cluster.kubectl import Kubectl
from sandbox.process import CHECKOUT, SandboxError
from tandem import __version__
from tests.support.commands import tandem
from tests.support.controller import CHART
from tests.support.rendering import manifest
from tests.support.run import or_skip

REPOSITORY = "--set=image.repository=example.com/tandem"


def rendered(kubectl, *flags, chart=CHART):
    objects = yaml.safe_load_all(kubectl.helm("template", "tandem", chart, REPOSITORY, *flags))
    return {each["kind"]: each for each in objects if each}


def test_the_image_has_no_default_registry(kubectl):
    with pytest.raises(SandboxError, match=r"set image\.repository"):
        kubectl.helm("template", "tandem", CHART)


def test_a_mistyped_value_is_refused(kubectl):
    with pytest.raises(SandboxError, match="tga"):
        rendered(kubectl, "--set=image.tga=1")


@pytest.mark.parametrize(("tag", "expected"), [("", __version__), (20260101, "20260101"), ("no", "no")])
def test_image_values_reach_the_operator_and_the_pods_that_it_makes(kubectl, tmp_path, tag, expected):
    values = {"image": {"tag": tag, "pullPolicy": "Always"}, "imagePullSecrets": [{"name": "cred"}]}
    (tmp_path / "values.yaml").write_text(yaml.safe_dump(values))

    deployment = rendered(kubectl, "-f", tmp_path / "values.yaml")["Deployment"]["spec"]

    (container,) = deployment["template"]["spec"]["containers"]
    assert (container["image"], container["imagePullPolicy"]) == (f"example.com/tandem:{expected}", "Always")
    flags = {f"--image={container['image']}", "--image-pull-policy=Always", "--image-pull-secret=cred"}
    assert flags <= set(container["args"])
    assert deployment["template"]["spec"]["imagePullSecrets"] == [{"name": "cred"}]
    assert (deployment["replicas"], deployment["strategy"]) == (1, {"type": "Recreate"})


def test_the_packaged_chart_holds_the_generated_crd(kubectl, tmp_path):
    kubectl.helm("package", CHART, "-d", tmp_path)

    crd = rendered(kubectl, chart=tmp_path / f"tandem-{__version__}.tgz")["CustomResourceDefinition"]

    (source,) = (CHECKOUT / "crds").glob("*.yaml")
    assert crd["spec"] == yaml.safe_load(source.read_text())["spec"]
    assert "CustomResourceDefinition" not in rendered(kubectl, "--set=crd.install=false")


def test_the_operator_may_read_no_secret_and_write_no_spec_or_pod(kubectl):
    rules = rendered(kubectl)["ClusterRole"]["rules"]

    rights = {(resource, verb) for rule in rules for resource in rule["resources"] for verb in rule["verbs"]}

    assert not [right for right in rights if "*" in right or right[0].startswith(("secrets", "pods/"))]
    for resource in ("inferenceservices", "pods"):
        assert {verb for name, verb in rights if name == resource} <= {"get", "list", "watch"}


def test_an_uninstall_keeps_services_and_the_chart_installs_again(test_run):
    server = ApiServer(f"{test_run.name}-chart")
    with or_skip():
        server.up(test_run.owner)
    try:
        kubectl = Kubectl(server.kubeconfig)
        assert "Tandem is not installed" in tandem(kubectl, "status", "qwen").stderr
        kubectl.helm("install", "tandem", CHART, REPOSITORY)
        kubectl("wait", "--for=condition=Established", "crd", "--all")
        kubectl.apply(manifest({"name": "qwen"}))

        kubectl.helm("uninstall", "tandem")

        assert kubectl.items("deployments") == []
        assert "deletionTimestamp" not in kubectl.items("crd")[0]["metadata"]
        kubectl.helm("install", "tandem", CHART, REPOSITORY)
        assert kubectl.find("tdm", "qwen")
    finally:
        server.down()
