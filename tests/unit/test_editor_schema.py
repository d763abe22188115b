import json

import pytest
import yaml
from jsonschema import Draft7Validator

from tandem.api import editor
from tandem.cli import main
from tests.support import pod_schema
from tests.support.rendering import EXAMPLES, FULL, ROOT, manifest

VALIDATOR = Draft7Validator(editor.schema())


def test_the_committed_schema_is_current(capsys):
    assert main(["schema"]) == 0
    stale = "run: tandem schema > schema/inferenceservice.json"
    assert capsys.readouterr().out == (ROOT / "schema/inferenceservice.json").read_text(), stale


def test_the_table_of_pod_fields_is_current():
    assert json.loads(pod_schema.FILE.read_text()) == pod_schema.generate(), "run tests.support.pod_schema"


def test_the_schema_takes_every_example():
    Draft7Validator.check_schema(VALIDATOR.schema)
    documents = [each for file in EXAMPLES for each in yaml.safe_load_all(file.read_text())]
    for document in (manifest(**FULL), manifest(prefill=None, gpu={"vendor": None}), *documents):
        if document["kind"] == "InferenceService":
            VALIDATOR.validate(document)


@pytest.mark.parametrize(
    "spec",
    [
        {"model": None},
        {"decode": {"replica": 1}},
        {"engine": {"version": 25.1}},
        {"engine": {"type": "other"}},
        {"gpu": {"memoryFraction": 0}},
        {"decode": {"resources": {"requests": {"cpu": 0.5}}}},
        {"health": {"drainTimeout": "5 minutes"}},
    ],
)
def test_the_schema_refuses_a_bad_field(spec):
    assert not VALIDATOR.is_valid(manifest(**spec))
