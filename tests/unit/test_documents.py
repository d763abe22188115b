"""Reading manifests: encodings, several documents, line numbers and limits."""

import io
import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.cli import main
from tandem.cli.files import documents, syntax
from tandem.cli.files.documents import Document, Problem
from tests.support.rendering import manifest

GOOD = """\
apiVersion: serving.tandem.dev/v1alpha1
kind: InferenceService
metadata:
  name: qwen
spec:
  engine: {version: "0.35.0"}
  model:
    uri: hf://org/model
"""
OTHER = "apiVersion: v1\nkind: ConfigMap\n"
MERGE_BOMB = "a0: &a0 {a: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40))


@pytest.fixture
def validate(monkeypatch, capsys):
    """Reads standard input, and returns the JSON report."""

    def validate(content, *sources):
        data = content.encode() if isinstance(content, str) else content
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        code = main(["validate", "-o", "json", "-f", *map(str, sources or ["-"])])
        result = json.loads(capsys.readouterr().out)
        assert code == (not result["valid"])
        return result

    return validate


def places(result):
    return [(each["line"], each["severity"], each["path"]) for each in result["findings"]]


@pytest.mark.parametrize("encode", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-16")])
def test_every_finding_has_its_line(validate, encode):
    rest = """\
    uri: hf://org/other
  decode:
    args:
      - --enforce-eager
      - --swap-space
    resources:
      limits:
        cpu: 1
        nvidia.com/gpu: 1
    podTemplate:
      spec:
        containers:
          - name: sidecar
          - name: engine
            image: other
  replicas: 2
"""
    result = validate(encode(f"{OTHER}---\na: [\n---\n{GOOD}{rest}"))
    assert places(result) == [
        (1, "note", None),
        (5, "error", None),
        (14, "error", "spec.model.uri"),
        (18, "error", "spec.decode.args[1]"),
        (22, "error", "spec.decode.resources.limits.nvidia.com/gpu"),
        (28, "error", "spec.decode.podTemplate.spec.containers[name=engine].image"),
        (29, "error", "spec.replicas"),
    ]
    assert "spec.decode.replicas" in result["findings"][-1]["fix"]
    assert result["services"] == [{"file": "-", "line": 6, "name": "qwen", "valid": False}]


def test_json_has_lines_and_duplicates_too(validate):
    text = json.dumps(manifest(paused=False, prefil={}), indent="\t").replace(
        '"paused"', '"paused": true, "paused"'
    )
    assert places(validate(text)) == [(11, "error", "spec.paused"), (12, "error", "spec.prefil")]


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_json_that_is_not_yaml_is_read_as_json(ensure_ascii):
    value = {"k" * 2000: ["😀\x7f\x85\u2028", 'a/"b": \\', 1e30], "<<": {"y": "NaN"}}
    text = json.dumps(value, ensure_ascii=ensure_ascii, separators=(",\r", "\n\t:")).replace("/", "\\/")
    (document,) = documents.parse(text.encode(), "file")
    assert (document.value, document.line_of("<<.y")) == (value, 3)


def test_an_anchor_can_be_redefined_and_an_alias_has_its_own_line():
    (document,) = documents.parse(b"a: &x 1\nb: &x {name: null}\nc:\n- *x\n- *x\n", "file")
    assert (document.value["c"], document.line_of("c[1]")) == ([{"name": None}] * 2, 5)


def test_bytes_that_are_not_utf8_are_replaced_with_a_warning():
    problem, document = documents.parse("a: 1\nb: café".encode("latin-1"), "file")
    assert (problem.line, problem.fatal, document.value) == (2, False, {"a": 1, "b": "caf\ufffd"})


def test_objects_in_a_row_and_nested_lists_are_all_read(validate):
    listing = {
        "kind": "List",
        "items": [{"kind": "InferenceServiceList", "items": [manifest({"name": "b"})]}],
    }
    text = "".join(map(json.dumps, (manifest({"name": "a"}), listing, {"kind": "List", "items": None})))
    assert [each["name"] for each in validate(text)["services"]] == ["a", "b"]


def test_other_kinds_are_skipped_whatever_they_hold(validate):
    kserve = "apiVersion: serving.kserve.io/v1beta1\nkind: InferenceService\nspec: {a: 1, a: 2}\n"
    result = validate(f"# Source: chart/a.yaml\n---\n{kserve}--- # empty\n---\n{GOOD}...\n")
    assert (result["valid"], places(result)) == (True, [(3, "note", None)])


@pytest.mark.parametrize(
    "text",
    [
        GOOD.replace("tandem.dev", "tandm.dev"),
        GOOD.replace("kind: InferenceService", "kind: InferenceServices"),
        GOOD.replace("serving.tandem.dev/", ""),
        GOOD + OTHER,
        (OTHER + "---\n" + GOOD).replace("\n", "\r"),
    ],
    ids=["group", "kind", "no group", "no separator", "CR"],
)
def test_a_typo_does_not_let_a_service_go_unchecked(validate, text):
    assert not validate(f"{GOOD}---\n{text}")["valid"]


def test_a_service_that_would_overwrite_another_warns(validate):
    assert places(validate(f"{GOOD}---\n{GOOD}")) == [(13, "warning", "metadata.name")]


def test_an_empty_prefill_line_warns_that_there_is_no_pool(validate):
    assert places(validate(GOOD + "  prefill:\n")) == [(9, "warning", "spec.prefill")]
    assert validate(GOOD + "  prefill: {}\n  rdma: {}\n")["findings"][0]["path"] == "spec.model.revision"


def test_an_unquoted_number_hides_no_other_error_in_args(validate):
    result = validate(GOOD + "  decode: {args: [--swap-space, 4, --enforce-egar]}")
    assert sorted(path for *_, path in places(result)) == [f"spec.decode.args[{n}]" for n in range(3)]


def test_flags_are_not_checked_against_a_version_that_could_not_be_read(validate):
    text = GOOD.replace('"0.35.0"', "0.6, args: [--worker-use-ray]")
    assert places(validate(text)) == [(6, "error", "spec.engine.version")]


def test_a_status_that_this_release_does_not_know_warns(validate):
    assert places(validate(GOOD + "status: {phase: Running}")) == [(9, "warning", "status")]


@pytest.mark.parametrize("status", ['{observedGeneration: "1"}', "{decode: {desired: many}}"])
def test_a_status_of_the_wrong_type_warns_and_is_left_out_of_a_render(validate, tmp_path, capsys, status):
    (path := tmp_path / "qwen.yaml").write_text(f"{GOOD}status: {status}")

    assert places(validate(path.read_text())) == [(9, "warning", "status")]
    assert main(["render", "-f", str(path)]) == 0
    assert "kind: Deployment" in capsys.readouterr().out


def test_folders_are_read_to_the_depth_that_is_asked(validate, tmp_path):
    (tmp_path / "deep.yaml").mkdir()
    for name, text in (
        ("a.yml", GOOD),
        ("notes.md", "["),
        ("kustomization.yaml", "a: 1"),
        ("deep.yaml/b.yaml", GOOD),
    ):
        (tmp_path / name).write_text(text)
    shallow, deep = validate("", tmp_path), validate("", tmp_path, "-R")
    assert (shallow["valid"], len(shallow["services"]), len(deep["services"])) == (True, 1, 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"#" * (syntax.MAX_BYTES + 1), "larger than 8 MiB"),
        ('{"a":' * 100_000, "100 levels"),
        ("- " * 100_000, "100 levels"),
        ("a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(200)), "100 levels"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a,' * 100}]", "8 MiB, counting its aliases"),
        (MERGE_BOMB, "500000 values, counting its aliases"),
        ('{"a": NaN}', "NaN and infinity are not JSON"),
        ("---\n" * 10_001, "10000 documents"),
        (f"{GOOD}    name: {'x' * 300_000}", "256 KiB"),
        ("a:\n\tb: 1", "not tabs"),
        ("name: {{ .Values.name }}", "helm template"),
        (GOOD.encode("utf-16-le"), "save it as UTF-8"),
        ("```yaml\na: 1", "code fence"),
        ("a:\u00a0b\nc: 1", "line 1 has the character U+00A0"),
        (GOOD.replace("name:", "generateName:"), "cannot use generateName"),
        ("a: \x1b", "control character"),
        ("replicas: 1", "needs apiVersion and kind"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_unusable_input_is_refused_with_the_cause(validate, content, message):
    (finding,) = validate(content)["findings"]
    assert message in f"{finding['reason']} {finding['fix']}"


def test_a_file_cannot_send_escape_codes_to_the_terminal(tmp_path, capsys):
    (tmp_path / "in.json").write_text(json.dumps(manifest(**{"\x1b[2J\ud800": 1})))
    assert main(["validate", "-f", str(tmp_path)]) == 1
    assert "spec. [2J\ufffd: is not a known field" in capsys.readouterr().err


PIECES = [
    *GOOD.splitlines(keepends=True),
    *"[]{}:,-?|>&*!%\"'\\\n\t 0",
    "<<: ",
    "&a ",
    "*a",
    "---\n",
    "!!int ",
    ".nan",
]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(PIECES), max_size=14).map(lambda parts: "".join(parts).encode()) | st.binary()
)
def test_any_bytes_give_json_values_or_problems(data):
    for each in documents.parse(data, "file"):
        assert (
            json.dumps(each.value, allow_nan=False)
            if isinstance(each, Document)
            else isinstance(each, Problem)
        )
