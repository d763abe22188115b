"""NVIDIA's templates, filled for each example, go through Triton's own schema: `make test-triton`."""

import json
import os
import re
from pathlib import Path

import pytest

from sandbox.install import parsers
from sandbox.process import SandboxError, run
from tandem.cli import main
from tandem.engines.triton.templates import KEYS
from tests.support.launches import TRITON_EXAMPLES, examples, launch_of, launched, plan, templates

TEMPLATES = Path(os.environ.get("TRITON_TEMPLATES") or "/nonexistent").resolve()
pytestmark = pytest.mark.skipif(
    not os.environ.get("TRITON_TEMPLATES"), reason="set TRITON_TEMPLATES to a copy of /app/all_models"
)

PARSE = """
import json, pathlib, sys
from google.protobuf import json_format, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

def read(file):
    config = text_format.Parse(file.read_text(), ModelConfig())
    return json_format.MessageToDict(config, preserving_proto_field_name=True)

print(json.dumps({file.parent.name: read(file) for file in pathlib.Path(sys.argv[1]).glob("*/config.pbtxt")}))
"""
LAUNCHES = {
    subject.name: launch
    for file in TRITON_EXAMPLES
    for subject in examples(f"triton/{file.stem}")
    if (launch := launch_of(subject)).steps
}


def parsed(repository):
    return json.loads(run(parsers.tritonclient(), "-c", PARSE, repository))


def prepared(launch, folder):
    """Runs both init containers' commands, with this machine's paths."""
    (folder / "plan").write_text(launch.files["repository.json"])
    copy, prepare = launch.steps
    paths = {copy.folder.path: str(folder), "/etc/tandem/engine/repository.json": str(folder / "plan")}
    run(*copy.command[:2], TEMPLATES, folder / Path(copy.command[2]).name)
    assert main([paths.get(word, word) for word in prepare.command[1:]]) == 0
    return parsed(folder / "repository")


def strings(config):
    return {value["string_value"] for value in config.get("parameters", {}).values()}


@pytest.mark.parametrize("name", LAUNCHES)
def test_the_repository_parses_holds_each_value_and_its_models_fit_together(name, tmp_path):
    models, configs = plan(LAUNCHES[name]), prepared(LAUNCHES[name], tmp_path)
    assert {folder: config["name"] for folder, config in configs.items()} == {each: each for each in models}
    for model, config in configs.items():
        template, values = (
            (TEMPLATES / models[model]["template"] / "config.pbtxt").read_text(),
            models[model]["values"],
        )
        quoted = set(re.findall(r'string_value: *"\$\{(\w+)\}"', template))
        assert {values[key] for key in quoted & values.keys()} <= strings(config)
        assert config["max_batch_size"] == LAUNCHES[name].max_sequences
        decoupled = config.get("model_transaction_policy", {}).get("decoupled", False)
        assert decoupled == (values.get("decoupled_mode") == "true")
        for step in config.get("ensemble_scheduling", {}).get("step", ()):
            callee = configs[step["model_name"]]
            assert step["input_map"].keys() <= {each["name"] for each in callee["input"]}, step["model_name"]
            assert step["output_map"].keys() <= {each["name"] for each in callee["output"]}, step[
                "model_name"
            ]


def test_awkward_text_stays_one_string(tmp_path):
    path = '/a "b" \\ ${engine_dir} é, c:d'
    launch = launched(**templates({"parameters": {"tensorrt_llm": {"lora_prefetch_dir": path}}}))
    assert (
        prepared(launch, tmp_path)["tensorrt_llm"]["parameters"]["lora_prefetch_dir"]["string_value"] == path
    )


@pytest.mark.parametrize("template", KEYS)
def test_the_known_keys_are_the_templates(template):
    lines = (TEMPLATES / template / "config.pbtxt").read_text().splitlines()
    text = "\n".join(line for line in lines if not line.lstrip().startswith("#"))
    assert set(re.findall(r"\$\{(\w+)\}", text)) == KEYS[template].keys()


def test_the_llm_api_model_is_a_repository_as_it_stands():
    assert parsed(TEMPLATES / "llmapi").keys() == {"tensorrt_llm"}
    assert "LLM_CONFIG_PATH" in (TEMPLATES / "llmapi/tensorrt_llm/1/model.py").read_text()


def test_the_schema_refuses_a_template_that_is_not_filled():
    with pytest.raises(SandboxError, match="ParseError"):
        parsed(TEMPLATES / "inflight_batcher_llm")
