"""The `tandem` program as a user runs it, with nothing but a kubeconfig."""

import os
import subprocess
import sys

from sandbox.cluster.kubectl import Kubectl


def tandem_argv(kubectl: Kubectl, *words: str) -> list[str]:
    where = ["--kubeconfig", str(kubectl.kubeconfig), "-n", kubectl.namespace]
    return [sys.executable, "-m", "tandem", words[0], *where, *words[1:]]


def tandem(kubectl: Kubectl, *words: str) -> subprocess.CompletedProcess[str]:
    env = {name: value for name, value in os.environ.items() if name != "KUBECONFIG"}
    return subprocess.run(tandem_argv(kubectl, *words), capture_output=True, text=True, env=env, timeout=300)
