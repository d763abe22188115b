"""The simulator takes and refuses the command lines that vLLM's own parser did."""

import json
from pathlib import Path

import pytest

from sandbox.simulator.vllm.options import parse

CASES = json.loads((Path(__file__).parents[1] / "fixtures/vllm/argcheck-0.33.0.json").read_text())["cases"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: " ".join(case["argv"])[:60])
def test_the_verdict_is_vllms(case, capsys):
    try:
        parse(["serve", "a/model", *case["argv"]], {})
    except SystemExit as refusal:
        first_line = case["result"].removeprefix("REJECTED: ").splitlines()[0]
        assert first_line in f"{refusal} {capsys.readouterr().err}"
    else:
        assert case["result"] == "accepted"


def test_flags_may_be_spelt_with_underscores_or_cut_short():
    options = parse(["serve", "a/model", "--max_num_seqs=3", "--max-model-l", "2K", "-tp", "2"], {})
    assert (options.max_sequences, options.max_length, options.tensor_parallel) == (3, 2048, 2)


def test_chained_connectors_are_all_found():
    nixl = {"kv_connector": "NixlConnector", "kv_connector_extra_config": {"kv_lease_duration": 7}}
    chain = {"connectors": [nixl, {"kv_connector": "OffloadingConnector"}]}
    config = {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": chain}
    environ = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "pod", "VLLM_NIXL_SIDE_CHANNEL_PORT": "5601"}
    options = parse(["serve", "a/model", "--kv-transfer-config", json.dumps(config)], environ)
    assert (options.nixl.host, options.nixl.port, options.nixl.lease) == ("pod", 5601, 7)
    assert options.offloading
