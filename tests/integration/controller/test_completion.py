"""Completion as bash and kubectl ask for it, and Tandem as kubectl's plugin."""

import os
import sys
from pathlib import Path

import pytest

from sandbox.install import programs
from sandbox.process import run
from tandem import __version__
from tests.support.rendering import manifest

# What bash does on Tab: it calls the function that `complete` names, and reads COMPREPLY.
TAB = """
source <(tandem completion bash)
COMP_LINE=$1 COMP_POINT=${#1} COMP_TYPE=9
$(complete -p tandem | sed 's/.* -F \\([^ ]*\\) .*/\\1/') tandem 2>/dev/null
echo "${COMPREPLY[@]}"
"""


@pytest.fixture
def env(kubectl):
    return kubectl.env | {"PATH": f"{Path(sys.executable).parent}:{programs.clients()}:{os.environ['PATH']}"}


def test_bash_completes_commands_flags_and_the_names_of_services(kubectl, env, tmp_path):
    kubectl.apply(manifest({"name": "qwen"}), manifest({"name": "llama"}))

    def tab(line):
        return run("bash", "-c", TAB, "-", line, env=env).split()

    assert tab("tandem v") == ["validate", "verify"]
    assert tab("tandem schema --h") == ["--help"]
    assert tab(f"tandem status -n {kubectl.namespace} ") == ["llama", "qwen"]
    assert tab(f"tandem status --kubeconfig {tmp_path / 'absent'} ") == []


def test_kubectl_runs_and_completes_the_plugin(kubectl, env):
    kubectl.apply(manifest({"name": "qwen"}), manifest({"name": "llama"}))

    def offered(*words):
        return run("kubectl", "__complete", "tandem", *words, env=env).split()

    assert run("kubectl", "tandem", "--version", env=env) == f"tandem {__version__}\n"
    assert offered("completion", "") == ["bash", "zsh", "fish", ":0"]
    assert offered("-n", kubectl.namespace, "status", "q") == ["qwen", ":0"]
