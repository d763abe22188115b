"""The chart, on an API server of its own: it installs the CRD."""

import shutil

import pytest
import yaml

from sandbox.cluster.control_plane import ApiServer
from sandbox.cluster.kubectl import Kubectl
from sandbox.process import CHECKOUT, SandboxError, wait_until
from tandem import __version__
from tandem.api import names
from tandem.cli import installation, parser_for
from tandem.render.monitor import Monitoring
from tests.support.commands import tandem
from tests.support.controller import CHART
from tests.support.rendering import as_started, manifest
from tests.support.run import or_skip

REPOSITORY = "--set=image.repository=example.com/tandem"


def rendered(kubectl, *flags, chart=CHART):
    objects = yaml.safe_load_all(kubectl.helm("template", "tandem", chart, REPOSITORY, *flags))
    return {each["kind"]: each for each in objects if each}


def as_the_operator_reads(deployment):
    words, _ = as_started(deployment["template"], "operator")
    return parser_for("operator").parse_args(["operator", *words])


def test_the_image_has_no_default_registry(kubectl):
    with pytest.raises(SandboxError, match=r"set image\.repository"):
        kubectl.helm("template", "tandem", CHART)


@pytest.mark.parametrize(
    ("value", "word"),
    [("image.tga=1", "tga"), ("registryPrefix=https://m", "registryPrefix"), ("watchNamespaces=a", "array")],
)
def test_a_mistyped_value_is_refused(kubectl, value, word):
    with pytest.raises(SandboxError, match=word):
        rendered(kubectl, f"--set={value}")


@pytest.mark.parametrize(("tag", "expected"), [("", __version__), (20260101, "20260101"), ("no", "no")])
def test_image_values_reach_the_operator_and_the_pods_that_it_makes(kubectl, tmp_path, tag, expected):
    values = {"image": {"tag": tag, "pullPolicy": "Always"}, "imagePullSecrets": [{"name": "cred"}]}
    (tmp_path / "values.yaml").write_text(yaml.safe_dump(values))

    deployment = rendered(kubectl, "-f", tmp_path / "values.yaml")["Deployment"]["spec"]

    (container,) = deployment["template"]["spec"]["containers"]
    assert (container["image"], container["imagePullPolicy"]) == (f"example.com/tandem:{expected}", "Always")
    args = as_the_operator_reads(deployment)
    assert (args.image, args.image_pull_policy, args.image_pull_secret) == (
        container["image"],
        "Always",
        ["cred"],
    )
    assert deployment["template"]["spec"]["imagePullSecrets"] == [{"name": "cred"}]


@pytest.mark.parametrize(
    ("flags", "user"),
    [
        ((), {}),
        (("--set=podSecurityContext.runAsUser=1000540000",), {"runAsUser": 1000540000}),
        (("--set=podSecurityContext.runAsUser=null",), {}),
    ],
)
def test_the_operator_has_no_fixed_user_unless_one_is_chosen(kubectl, flags, user):
    pod = rendered(kubectl, *flags)["Deployment"]["spec"]["template"]["spec"]

    assert (
        pod["securityContext"] == {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}} | user
    )


def test_replicas_elect_a_leader_and_other_values_reach_the_operator(kubectl):
    values = "registryPrefix=m.example.com,watchNamespaces={a,b},monitoring.labels.release=p"
    deployment = rendered(kubectl, f"--set={values},monitoring.podMonitors=false")["Deployment"]["spec"]

    args = as_the_operator_reads(deployment)

    assert (deployment["replicas"], args.leader_elect) == (2, True)
    assert (args.registry_prefix, args.namespace) == ("m.example.com", ["a", "b"])
    assert installation.monitoring(args) == Monitoring(enabled=False, labels={"release": "p"})


def test_with_chosen_namespaces_nothing_need_be_cluster_wide(kubectl):
    values = "--set=watchNamespaces={a,b},aggregateRoles=false,crd.install=false"

    objects = list(yaml.safe_load_all(kubectl.helm("template", "tandem", CHART, REPOSITORY, values)))

    assert all("namespace" in each["metadata"] for each in objects)
    bound = {each["metadata"]["namespace"] for each in objects if each["kind"] == "RoleBinding"}
    assert bound == {"a", "b", kubectl.namespace}


def test_the_packaged_chart_holds_the_generated_crds(kubectl, tmp_path):
    kubectl.helm("package", CHART, "-d", tmp_path)

    packaged = kubectl.helm("template", "tandem", tmp_path / f"tandem-{__version__}.tgz", REPOSITORY)

    objects = filter(None, yaml.safe_load_all(packaged))
    crds = {each["metadata"]["name"]: each["spec"] for each in objects if each["kind"].startswith("Custom")}
    sources = (CHECKOUT / "crds").glob("*.yaml")
    assert crds == {source.stem: yaml.safe_load(source.read_text())["spec"] for source in sources}
    assert "CustomResourceDefinition" not in rendered(kubectl, "--set=crd.install=false")


def operators_rights(kubectl, *flags):
    roles = rendered(kubectl, "--set=aggregateRoles=false", *flags)
    rules = roles["ClusterRole"]["rules"] + roles["Role"]["rules"]
    return {(resource, verb) for rule in rules for resource in rule["resources"] for verb in rule["verbs"]}


def test_the_operator_may_read_no_secret_and_write_no_spec_or_pod(kubectl):
    rights = operators_rights(kubectl, "--set=annotatePods=false")

    assert not [right for right in rights if "*" in right or right[0].startswith(("secrets", "pods/"))]
    for resource in ("inferenceservices", "inferenceendpoints", "pods"):
        assert {verb for name, verb in rights if name == resource} <= {"get", "list", "watch"}


def test_annotating_pods_is_on_by_default_and_takes_one_more_right(kubectl):
    without = operators_rights(kubectl, "--set=annotatePods=false")

    assert operators_rights(kubectl) - without == {("pods", "patch")}


def older_chart(folder):
    """The chart as it would be before `spec.paused` was added."""
    shutil.copytree(CHART, folder)
    crd = yaml.safe_load((folder / "files/crd.yaml").read_text())
    del crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]["paused"]
    (folder / "files/crd.yaml").write_text(yaml.safe_dump(crd))
    return folder


def granted(kubectl, role):
    rules = kubectl.get("clusterrole", role)["rules"] or ()
    ours = (rule for rule in rules if rule.get("apiGroups") == [names.GROUP])
    return {(each.partition("/")[2], verb) for r in ours for each in r["resources"] for verb in r["verbs"]}


def test_the_life_of_an_installation(test_run, tmp_path):
    server = ApiServer(f"{test_run.name}-chart")
    with or_skip():
        server.up(test_run.owner)
    try:
        kubectl = Kubectl(server.kubeconfig)
        assert "Tandem is not installed" in tandem(kubectl, "status", "qwen").stderr
        kubectl.helm("install", "tandem", older_chart(tmp_path / "older"), REPOSITORY)
        kubectl.wait_crd(f"{names.PLURAL}.{names.GROUP}")
        with pytest.raises(SandboxError, match="paused"):
            kubectl.apply(manifest(paused=True))

        kubectl.helm("upgrade", "tandem", CHART, REPOSITORY)

        wait_until(lambda: kubectl.apply(manifest(paused=True)) or True, "the upgraded CRD")
        wait_until(lambda: {("", "create"), ("scale", "patch")} <= granted(kubectl, "admin"), "aggregation")
        wait_until(lambda: granted(kubectl, "edit") > granted(kubectl, "view") > set(), "aggregation")
        assert {verb for _, verb in granted(kubectl, "view")} == {"get", "list", "watch"}
        assert ("status", "patch") not in granted(kubectl, "admin")

        kubectl.helm("uninstall", "tandem")

        assert kubectl.items("deployments") == []
        assert "deletionTimestamp" not in kubectl.items("crd")[0]["metadata"]
        kubectl.helm("install", "tandem", CHART, REPOSITORY)
        assert kubectl.find("tdm", "qwen")
    finally:
        server.down()
