"""What `tandem verify` says where it cannot try a tier. tests/vllm/test_offload.py tries a real one."""

import pytest

from tandem.cli import main
from tests.support.rendering import manifest

TIER = {"kv": {"offload": {"cpu": "1Gi"}}}


@pytest.mark.parametrize(
    ("spec", "flags", "words"),
    [
        ({}, ["--offload"], "qwen offloads nothing"),
        (TIER, [], "Add --offload to try the offload tier, which empties the device cache"),
        (TIER, ["--offload"], "no decode pod is ready"),
        (TIER | {"gpu": {"vendor": "none"}}, ["--offload"], "qwen has an invalid spec"),
    ],
    ids=["no tier", "no flag", "no pod", "invalid"],
)
def test_a_tier_that_is_not_tried_is_exit_2_with_the_reason(kubectl, capsys, spec, flags, words):
    kubectl.apply(manifest(**spec))

    assert (
        main(["verify", "qwen", "--kubeconfig", str(kubectl.kubeconfig), "-n", kubectl.namespace, *flags])
        == 2
    )
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("text", ["0", "-1", "nan", "soon"])
def test_a_timeout_is_a_positive_number(capsys, text):
    with pytest.raises(SystemExit):
        main(["verify", "qwen", f"--timeout={text}"])
    assert "is not a number of seconds above zero" in capsys.readouterr().err
