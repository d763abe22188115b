"""A deleted or edited child comes back, and nothing else is ever written."""

import json

import pytest

from sandbox.process import wait_until
from tests.support.rendering import AWKWARD
from tests.support.status import event_reasons, wait_event

ENGINE = "/spec/template/spec/containers/0"


def content(child):
    metadata = child["metadata"]
    return child.get("spec"), child.get("data"), metadata["labels"], metadata.get("ownerReferences")


def json_patch(op, path, value=None):
    return "patch", "--type=json", "-p", json.dumps([{"op": op, "path": path, "value": value}])


EDITS = {
    "scaled replicas": ("deployment", "decode", ("scale", "--replicas=3")),
    "a changed image": ("deployment", "decode", json_patch("replace", f"{ENGINE}/image", "x")),
    "a removed argument": ("deployment", "decode", json_patch("remove", f"{ENGINE}/args/1")),
    "a removed variable": ("deployment", "decode", json_patch("remove", f"{ENGINE}/env/0")),
    "an added variable": (
        "deployment",
        "decode",
        json_patch("add", f"{ENGINE}/env/-", {"name": "X", "value": "1"}),
    ),
    "a stripped selecting label": ("deployment", "decode", ("label", "app.kubernetes.io/managed-by-")),
    "a stripped service label": ("deployment", "decode", ("label", "tandem.dev/service-")),
    "a stripped revision label": ("deployment", "decode", ("label", "tandem.dev/revision-")),
    "a stripped owner": ("deployment", "decode", json_patch("remove", "/metadata/ownerReferences")),
    "a revision's stripped label": (
        "controllerrevision",
        "decode",
        ("label", "app.kubernetes.io/managed-by-"),
    ),
    "emptied settings": ("configmap", "", json_patch("remove", "/data")),
    "a port changed by another program": (
        "service",
        "decode",
        (*json_patch("replace", "/spec/ports/0/port", 9), "--field-manager=other"),
    ),
    "a changed selector": ("service", "decode", json_patch("add", "/spec/selector/a", "b")),
    "an opened policy": ("networkpolicy", "", json_patch("replace", "/spec/ingress", [{}])),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_child_comes_back(op, name, edit):
    kind, role, (verb, *arguments) = EDITS[edit]
    op.create(name)
    found = op.children(name, kind, role=role)
    (child,) = (each for each in found if each["metadata"]["name"] != f"{name}-history")
    child_name = child["metadata"]["name"]

    op.kubectl(verb, f"{kind}/{child_name}", *arguments)

    assert child_name in wait_event(op.kubectl, name, "Repaired")["message"]
    after = op.kubectl.get(kind, child_name)
    assert content(after) == content(child)
    assert after["metadata"]["uid"] == child["metadata"]["uid"]


def test_deleted_children_come_back(op, name):
    op.create(name, prefill={})
    before = op.fingerprint(name)

    op.kubectl(
        "delete", ",".join({kind for kind, _ in before}), "-l", f"tandem.dev/service={name}", "--wait=false"
    )

    wait_until(lambda: op.fingerprint(name).keys() == before.keys(), "every child")
    assert not set(op.fingerprint(name).values()) & set(before.values())


def test_what_others_may_add_is_left(op, name):
    op.create(name)
    op.kubectl("annotate", f"service/{name}", "example.com/note=kept")
    op.kubectl("rollout", "restart", f"deployment/{name}-router")
    op.kubectl("set", "env", f"deployment/{name}-router", "INJECTED=1", "--field-manager=injector")
    before = op.fingerprint(name)
    op.tap.calls.clear()

    op.catch_up()

    assert op.fingerprint(name) == before
    assert not op.tap.writes(f"/{name}-router") + op.tap.writes(f"/services/{name}")


def test_an_idle_operator_and_a_restarted_one_write_nothing(op, name):
    # The API server rewrites such quantities, drops such empty values and adds defaults.
    patch = {
        "metadata": {"annotations": {}},
        "spec": {"containers": [{"name": "engine", "stdin": False, "ports": [{"containerPort": 9}]}]},
    }
    op.create(
        name,
        prefill={"resources": {"limits": {"cpu": "1000m", "memory": "1024Mi"}}},
        engine={"env": [{"name": f"V{n}", "value": text} for n, text in enumerate(["", *AWKWARD])]},
        podTemplate=patch,
    )
    wait_until(lambda: op.kubectl.get("tdm", name)["status"]["prefill"]["replicas"], "status")
    wait_until(lambda: "rolling out" not in op.kubectl.condition(name, "Ready")["message"], "the routers")
    op.catch_up()
    op.tap.calls.clear()

    op.kubectl("annotate", f"tdm/{name}", "example.com/poke=1")
    op.catch_up()
    with op.stopped():
        pass
    op.catch_up()

    assert [
        call for call in op.tap.writes() if "/marker-" not in call.url and "/events" not in call.url
    ] == []
    reasons = event_reasons(op.kubectl, name)
    assert reasons.count("NewRevision") == 2
    assert "Repaired" not in reasons
    (pod,) = op.children(name, "pods", role="decode")
    values = {each["name"]: each.get("value", "") for each in pod["spec"]["containers"][0]["env"]}
    assert {"😀", "no", "0123", AWKWARD[-1]} <= set(values.values())


def test_a_child_deleted_while_the_watch_was_expired_comes_back(op, name):
    op.create(name)
    op.tap.cut()
    op.kubectl("delete", "service", name)
    op.tap.expired.add("services")
    op.tap.is_down = False

    wait_until(lambda: op.kubectl.find("service", name), "the Service")
    assert not op.tap.expired


def test_only_labelled_objects_are_listed_and_never_secrets(op, name):
    op.tap.calls.clear()
    with op.stopped():
        pass
    op.create(name, model={"uri": "hf://org/model", "tokenSecret": {"name": "hf"}})

    assert not [call for call in op.tap.calls if "secrets" in call.url]
    pods = [call for call in op.tap.calls if "/pods?" in call.url]
    assert pods
    assert all("labelSelector=" in call.url for call in pods)
