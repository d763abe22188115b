import re

import pytest

from sandbox import engines
from sandbox.process import CHECKOUT


@pytest.mark.parametrize(("stage", "env"), [("vllm", engines.VLLM_ENV), ("llamacpp", engines.LLAMACPP_ENV)])
def test_engine_on_kind_gets_the_variables_of_the_local_one(stage: str, env: dict[str, str]) -> None:
    dockerfile = (CHECKOUT / "sandbox/images/Dockerfile").read_text().replace("\\\n", " ")
    line = re.search(rf"AS {stage}\n.*?^ENV ([^\n]*)", dockerfile, re.DOTALL | re.MULTILINE)[1]
    stated = dict(pair.split("=") for pair in line.split())
    stated.pop("HF_HUB_CACHE", None)  # a path, which differs
    assert stated == env
