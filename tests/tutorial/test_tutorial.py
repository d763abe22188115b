"""The tutorial's commands, in one shell. Its `text` blocks must be in the output, where `...` is any text."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile

import pytest

from sandbox.cluster import choice
from sandbox.process import CHECKOUT
from tests.support.run import or_skip

BLOCK = re.compile(r"^```(sh|text)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture
def env():
    """With a TMPDIR of its own, so that it meets no cluster of the user's."""
    with or_skip():
        choice.choose("tutorial")
    assert not (CHECKOUT / "chat.yaml").exists(), "the tutorial would overwrite chat.yaml"
    with tempfile.TemporaryDirectory() as folder:
        own = {name: value for name, value in os.environ.items() if name not in ("SANDBOX", "MAKEFLAGS")}
        own["TMPDIR"] = folder
        try:
            yield own
        finally:
            subprocess.run(["make", "down"], cwd=CHECKOUT, env=own, check=True)
            (CHECKOUT / "chat.yaml").unlink(missing_ok=True)


@pytest.mark.timeout(1800)
def test_the_tutorial_does_what_it_says(env, tmp_path):
    blocks = BLOCK.findall((CHECKOUT / "docs/tutorial.md").read_text())
    script = "".join(text for language, text in blocks if language == "sh")
    shown = [line for language, text in blocks if language == "text" for line in text.splitlines()]

    with (tmp_path / "output").open("w") as log:
        options = {"cwd": CHECKOUT, "env": env, "stdout": log, "stderr": log, "start_new_session": True}
        shell = subprocess.Popen(
            ["bash", "-euo", "pipefail", "-c", script], stdin=subprocess.DEVNULL, **options
        )
        try:
            code = shell.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)  # its port-forward, after a failure

    print(output := (tmp_path / "output").read_text())
    assert code == 0
    assert len(shown) > 10
    for line in shown:
        found = re.search(".*".join(map(re.escape, line.split("..."))), output)
        assert found, line
        output = output[found.end() :]
