"""What preflight believes of vLLM's command line, against vLLM's own parser."""

import json
import os
import subprocess

import pytest

from sandbox import engines
from tandem.engines.vllm import values
from tests.support import vllm_parser
from tests.support.run import or_skip
from tests.support.vllm_args import ACCEPTED, REFUSED


@pytest.mark.vllm
def test_vllms_parser_agrees_on_what_each_flag_takes(tmp_path):
    with or_skip():
        python = engines.vllm.prefix() / "bin/python"
    cases = json.dumps([*ACCEPTED, *(args for args, _ in REFUSED)])
    argv = [python, "-P", vllm_parser.__file__, tmp_path / "out", cases]
    subprocess.run(argv, env=os.environ | engines.VLLM_ENV, check=True, timeout=600)

    *lines, verdicts = (tmp_path / "out").read_text().splitlines()
    real = {flag: rest for flag, *rest in map(str.split, lines)}
    assert values.table() == {flag: real.get(flag) for flag in values.table()}
    assert json.loads(verdicts) == [True] * len(ACCEPTED) + [False] * len(REFUSED)
