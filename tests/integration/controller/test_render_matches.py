"""`tandem render` beside what the operator has applied."""

import json

import pytest

from tandem.cli import main
from tandem.kube.objects import identity
from tests.support.controller import IMAGE
from tests.support.rendering import manifest

KINDS = "configmaps,networkpolicies,services,poddisruptionbudgets,deployments,statefulsets"


@pytest.mark.parametrize(
    "spec",
    [
        {"prefill": {"replicas": 2}, "expose": {"apiKeySecret": {"name": "keys"}, "annotations": {"a": "b"}}},
        {"decode": {"parallelism": {"tensor": 2, "nodes": 2}, "autoscale": {"max": 3}}},
    ],
    ids=["a pair", "a group"],
)
def test_render_prints_what_is_applied(op, name, spec, tmp_path, capsys):
    op.kubectl.apply(manifest({"name": name}, **spec))
    op.kubectl.wait_condition(name, "Reconciling")
    file = tmp_path / "service.json"
    file.write_text(json.dumps(op.kubectl.get("tdm", name)))
    capsys.readouterr()

    assert main(["render", "-f", str(file), "--image", IMAGE, "-o", "json"]) == 0

    rendered = {identity(each): each for each in json.loads(capsys.readouterr().out)["items"]}
    listed = op.kubectl("get", KINDS, "-l", f"tandem.dev/service={name}", "-o", "json")
    applied = {identity(each): each for each in json.loads(listed)["items"]}
    assert {*rendered, ("ConfigMap", f"{name}-history")} == applied.keys()
    for key, each in rendered.items():
        # One annotation is a hash of the whole object as it was sent, before the API server's defaults.
        assert "tandem.dev/applied" in each["metadata"]["annotations"]
        assert each["metadata"]["annotations"].items() <= applied[key]["metadata"]["annotations"].items()
        assert each["metadata"]["ownerReferences"] == applied[key]["metadata"]["ownerReferences"]
