"""What `tandem report` takes out."""

import json

import pytest

from tandem.cli.cluster.redaction import Redactor, own_log_lines

SECRET = "s3cr3t-0123456789"


@pytest.mark.parametrize(
    "holder",
    [
        {"env": [{"name": "ANYTHING", "value": SECRET}]},
        {"args": ["--admin-api-key", SECRET]},
        {"args": [f"--hf-token={SECRET}"]},
        {"command": ["sh", "-c", f"curl -H 'Authorization: Bearer {SECRET}'"]},
        {"args": ["--extra-config", json.dumps({"password": SECRET})]},
        {"extra": {"aws_secret_access_key": SECRET}},
        {"extra": {"url": f"redis://{SECRET}@cache:6379"}},
    ],
)
def test_a_credential_is_taken_out_where_it_is_stated_and_wherever_it_is_quoted(holder):
    redactor = Redactor()

    assert SECRET not in json.dumps(redactor.object({"spec": holder}))
    assert redactor.text(f"refused {SECRET}.") == "refused REDACTED."


def test_settings_and_references_stay():
    spec = {
        "model": {"tokenSecret": {"name": "hub-token", "key": "HF_TOKEN"}},
        "env": [{"name": "VLLM_USE_V1", "value": "1"}, {"name": "NCCL_DEBUG", "value": "INFO"}],
        "args": ["--max-num-batched-tokens", "16384000", "--tokenizer", "org/tokenizer"],
        "topologySpreadConstraints": [{"topologyKey": "kubernetes.io/hostname"}],
    }

    assert Redactor().object(spec) == spec


def test_an_engines_last_words_and_kubectls_copy_of_the_spec_are_left_out():
    annotations = {"kubectl.kubernetes.io/last-applied-configuration": "{}"}
    pod = {"annotations": annotations, "terminated": {"exitCode": 1, "message": "a prompt"}}

    assert Redactor().object(pod) == {"annotations": {}, "terminated": {"exitCode": 1}}


def test_a_log_keeps_nothing_that_an_engine_said_of_a_request():
    messages = ("request 7: 'a prompt'", "request 8 failed\nValueError: a prompt", "member a is ejected: b")
    log = "\n".join(["a prompt", *(json.dumps({"message": each}) for each in messages), '{"status": 200}'])

    assert [json.loads(line) for line in own_log_lines(log)] == [
        {"message": "request 7"},
        {"message": "request 8 failed"},
        {"message": "member a is ejected: b"},
        {"status": 200},
    ]
