"""What `tandem status`, `verify` and `operator` say when they cannot do their job."""

import json
import os
import socket
import subprocess

import pytest
import yaml

from tests.support.commands import tandem, tandem_argv
from tests.support.rendering import manifest


def refusal(done, code):
    assert (done.returncode, done.stdout) == (code, ""), done
    assert len(done.stderr.splitlines()) == 1, done.stderr
    return done.stderr


def test_an_unknown_name_is_answered_with_the_known_ones(kubectl):
    kubectl.apply(manifest({"name": "qwen"}))

    assert f"'qwn' in namespace {kubectl.namespace}, which has: qwen" in refusal(
        tandem(kubectl, "status", "qwn"), 1
    )


def test_a_watch_ends_quietly_when_its_reader_has_gone(kubectl):
    kubectl.apply(manifest({"name": "qwen"}))
    reader, writer = os.pipe()
    os.close(reader)

    with os.fdopen(writer, "w") as pipe:
        argv = tandem_argv(kubectl, "status", "qwen", "--watch")
        done = subprocess.run(argv, stdout=pipe, stderr=subprocess.PIPE, text=True, timeout=120)

    assert (done.returncode, done.stderr) == (141, "")


def test_status_says_that_no_operator_has_seen_the_service(kubectl):
    kubectl.apply(manifest({"name": "qwen"}))

    done = tandem(kubectl, "status", "tdm/qwen", "-o", "json")

    assert "the operator has not seen this spec" in json.loads(done.stdout)["problems"][0]


@pytest.mark.parametrize(
    ("spec", "words"), [({}, "no spec.prefill"), ({"prefill": {}}, "no prefill pod is ready")]
)
def test_verify_says_why_it_cannot_try(kubectl, spec, words):
    kubectl.apply(manifest({"name": "qwen"}, **spec))

    assert words in refusal(tandem(kubectl, "verify", "qwen"), 2)


def test_of_several_kubeconfigs_the_first_chooses_the_context(kubectl, tmp_path):
    kubectl.apply(manifest({"name": "qwen"}))
    (tmp_path / "later").write_text("current-context: elsewhere")

    done = tandem(kubectl, "status", "qwen", "--kubeconfig", f"{kubectl.kubeconfig}:{tmp_path / 'later'}")

    assert done.returncode == 0, done


def test_an_unknown_context_is_named(kubectl):
    assert "elsewhere" in refusal(tandem(kubectl, "status", "qwen", "--context", "elsewhere"), 1)


@pytest.mark.parametrize("text", [None, "", "- a", "a: ["])
def test_a_missing_or_broken_kubeconfig_is_named(kubectl, tmp_path, text):
    path = tmp_path / "config"
    if text is not None:
        path.write_text(text)

    assert str(path) in refusal(tandem(kubectl, "status", "qwen", "--kubeconfig", str(path)), 1)


@pytest.mark.parametrize("command", [("status", "qwen"), ("operator", "--image=x")])
def test_an_api_server_that_is_down_is_named(kubectl, tmp_path, command):
    config = yaml.safe_load(kubectl.kubeconfig.read_text())
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = config["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{closed.getsockname()[1]}"
        (tmp_path / "config").write_text(yaml.safe_dump(config))

        assert server in refusal(tandem(kubectl, *command, "--kubeconfig", str(tmp_path / "config")), 1)


def test_status_with_no_name_lists_the_services_and_endpoints(kubectl):
    assert f"No InferenceService in namespace {kubectl.namespace}" in tandem(kubectl, "status").stdout
    kubectl.apply(manifest({"name": "qwen"}))
    kubectl.apply(manifest({"name": "all"}) | {"kind": "InferenceEndpoint", "spec": {}})

    rows = [line.split() for line in tandem(kubectl, "status").stdout.splitlines()]
    everywhere = json.loads(tandem(kubectl, "status", "-A", "-o", "json").stdout)

    assert rows[1:] == [
        ["all", "Unknown", "-", "-", "NotObserved", "InferenceEndpoint"],
        ["qwen", "Unknown", "-", "-", "NotObserved", manifest()["spec"]["model"]["uri"]],
    ]
    assert (kubectl.namespace, "qwen") in [(each["namespace"], each["name"]) for each in everywhere["items"]]
    assert "leave out the name" in refusal(tandem(kubectl, "status", "qwen", "-A"), 2)


def test_a_report_overwrites_no_file(kubectl, tmp_path):
    kubectl.apply(manifest({"name": "qwen"}))
    (tmp_path / "mine").write_text("mine")

    assert "File exists" in refusal(tandem(kubectl, "report", "qwen", "--file", str(tmp_path / "mine")), 1)
    assert (tmp_path / "mine").read_text() == "mine"
