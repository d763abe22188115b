import json

import pytest
import yaml

from tandem.cli import main
from tests.support.rendering import EXAMPLES, manifest

GOOD = yaml.safe_dump(manifest())
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.fixture
def run(tmp_path, capsys):
    def run(command, content, *flags):
        file = tmp_path / "in.yaml"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return main([command, "-f", str(file), *flags]), *capsys.readouterr()

    return run


def test_every_example_is_valid(capsys):
    assert main(["validate", "-f", str(EXAMPLES[0].parent)]) == 0
    assert capsys.readouterr().out.count("is valid") >= 3


@pytest.mark.parametrize("command", ["validate", "render"])
def test_faults_are_listed_with_their_paths_and_nothing_is_rendered(run, command):
    code, out, err = run(command, yaml.safe_dump(manifest(decode={"replica": 1, "args": ["--port"]})))
    assert (code, out) == (1, "")
    assert "in.yaml:9: qwen: error: spec.decode.replica: is not a known field; did you mean replicas?" in err
    assert "spec.decode.args[0]: --port may not be set in args" in err


def test_render_prints_the_children_in_the_given_namespace(run):
    code, out, _ = run("render", GOOD, "-n", "llm", "--image", "example.com/t:2")
    objects = list(yaml.safe_load_all(out))
    assert code == 0
    assert [each["kind"] for each in objects].count("Deployment") == 2
    assert {each["metadata"]["namespace"] for each in objects} == {"llm"}
    assert out.count("image: example.com/t:2") == 2


@pytest.mark.parametrize(
    "content",
    [
        f"---\n---\napiVersion: v1\nkind: Secret\n---\n{GOOD}",
        json.dumps({"apiVersion": "v1", "kind": "List", "items": [manifest()]}, indent="\t"),
        GOOD.replace("\n", "\r\n").encode("utf-16"),
        GOOD + "    revision: 2026-01-02\n",
    ],
)
def test_files_are_read_as_kubectl_reads_them(run, content):
    assert run("validate", content)[0] == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "found no InferenceService"),
        ("apiVersion: serving.kserve.io/v1beta1\nkind: InferenceService", "found no InferenceService"),
        ("a: [", "not valid YAML"),
        (b"\xff\x00\x01", "is not text"),
        ("a: !!bool maybe", "not valid YAML"),
        ("just text", "is not a mapping"),
        (GOOD + "spec: {}", "spec: is stated twice"),
        ("[" * 5000, "nested more than 100 levels"),
        (BOMB, "counting its aliases"),
        ("&a [*a]", "around its own alias"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_an_unusable_file_gets_a_message(run, content, message):
    code, _, err = run("validate", content)
    assert code == 1
    assert message in err


def test_a_missing_file_gets_a_message(tmp_path, capsys):
    assert main(["validate", "-f", str(tmp_path / "absent.yaml")]) == 1
    assert "absent.yaml: error: No such file" in capsys.readouterr().err
