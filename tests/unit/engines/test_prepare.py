"""`tandem prepare`, on a small template of our own in the form of NVIDIA's."""

import json

import pytest

from tandem.cli import main

TEMPLATE = """\
# ${commented} is no key
name: "original"
max_batch_size: ${size}
input [ {
  name: "text"
} ]
step { model_name: "original" }
parameters { key: "dir" value: { string_value: "${dir}" } }
parameters { key: "optional" value: { string_value: "${optional}" } }
"""


@pytest.fixture
def prepare(tmp_path, capsys):
    source = tmp_path / "all_models/set/original"
    (source / "lib").mkdir(parents=True)
    (source / "lib/code.py").write_text("pass")
    (source / "config.pbtxt").write_text(TEMPLATE)

    def run(**changes):
        model = {"template": "set/original", "values": {"size": "8"}, "stated": []} | changes
        (tmp_path / "plan").write_text(json.dumps({"copy": model}))
        words = ["--engine", "triton", "--plan", str(tmp_path / "plan"), "--folder", str(tmp_path)]
        return main(["prepare", *words]), capsys.readouterr().err

    return run


def test_a_model_is_copied_renamed_and_filled_and_again_on_a_second_run(prepare, tmp_path):
    values = {"size": "8", "dir": '/a "b" \\ ${size}', "newer": "1"}
    assert prepare() == prepare(values=values, stated=["dir"], calls={"original": "other"}) == (0, "")
    made = tmp_path / "repository/copy"
    assert (made / "1").is_dir() and (made / "lib/code.py").read_text() == "pass"
    assert (made / "config.pbtxt").read_text().splitlines()[1:] == [
        'name: "copy"',
        "max_batch_size: 8",
        *("input [ {", '  name: "text"', "} ]"),
        'step { model_name: "other" }',
        r'parameters { key: "dir" value: { string_value: "/a \"b\" \\ ${size}" } }',
        'parameters { key: "optional" value: { string_value: "${optional}" } }',
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stated": ["commented"]}, "parameters.copy.commented: the template in this image has no such key"),
        ({"values": {}}, "the image's template for copy needs size"),
        ({"template": "set/gone"}, "the image has no template set/gone"),
    ],
)
def test_other_templates_than_the_plan_is_for_stop_the_pod_before_the_engine(prepare, changes, message):
    code, error = prepare(**changes)
    assert code == 1 and error.startswith("error: ") and message in error
