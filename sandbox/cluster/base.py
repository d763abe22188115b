"""What the demo and the tests need from a cluster, whichever kind it is."""

import abc
import contextlib
import functools
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path
from signal import Signals

from sandbox import images
from sandbox.cluster import lifetime, relay
from sandbox.cluster.kubectl import Kubectl
from sandbox.cluster.network import UPLINK
from sandbox.process import CHECKOUT, SandboxError, locked, say

PUBLISHED_NODE_PORT = 30800
MAX_NODES = 8

_DROP_ALL = f"""
table inet cut {{
    chain in {{ type filter hook prerouting priority -500; iifname "{UPLINK}" drop; }}
    chain out {{ type filter hook postrouting priority 500; oifname "{UPLINK}" drop; }}
}}
"""

# Prints "PID COMMAND" for each process that shares a mount namespace with process $1.
_LIST_PROCESSES = """
for process in /proc/[0-9]*; do
    [ "$process/ns/mnt" -ef "/proc/$1/ns/mnt" ] &&
        echo "${process#/proc/} $(tr '\\0\\n' '  ' <"$process/cmdline")"
done 2>/dev/null; true
"""


class Cluster(abc.ABC):
    """The first node also has the control plane and DNS. Clusters of different names run side by side."""

    def __init__(self, name: str) -> None:
        if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,31}", name):
            raise SandboxError(
                f"a cluster's name is up to 32 lower-case letters, digits and '-', not {name!r}"
            )
        self.name = name
        self.state = lifetime.state_root() / name
        self.kubeconfig = self.state / "kubeconfig"
        self.kubectl = Kubectl(self.kubeconfig)

    def up(self, owner: Path | None = None, nodes: int = 1) -> None:
        """Start it, unless it is up. With `owner`, it lasts only while that file is locked."""
        if not 1 <= nodes <= MAX_NODES:
            raise SandboxError(f"NODES must be from 1 to {MAX_NODES}, not {nodes}")
        with locked(self.state.with_suffix(".lock")):
            if self.is_up():
                self._check_is_as_asked(nodes)
                return
            self._install()
            say(f"Starting the cluster in {self.state}")

            def start() -> None:
                self.state.mkdir()
                self._start(owner, nodes)

            lifetime.start_afresh(start, self._remove)

    def down(self) -> None:
        self._remove()
        self.state.with_suffix(".lock").unlink(missing_ok=True)

    def nodes(self) -> list[str]:
        """Their names, from the first."""
        return sorted(node["metadata"]["name"] for node in self.kubectl.items("nodes"))

    def cut(self, node: str) -> None:
        """Drop every packet to or from a node in silence. Its pods run on."""
        self._check_can_be_cut(node)
        self.on_node("nft", _DROP_ALL, node=node)

    def join(self, node: str) -> None:
        """Undo `cut`."""
        self._check_can_be_cut(node)
        self.on_node("nft", "add table inet cut; delete table inet cut", node=node)

    @contextlib.contextmanager
    def cut_off(self, node: str) -> Iterator[None]:
        self.cut(node)
        try:
            yield
        finally:
            self.join(node)

    def drain(self, node: str) -> None:
        """Returns once its pods are gone. The node stays cordoned."""
        self.kubectl("drain", node, "--ignore-daemonsets", "--delete-emptydir-data", "--timeout=8m")

    @property
    def published_url(self) -> str:
        """Where the host reaches a Service whose node port is PUBLISHED_NODE_PORT."""
        return f"http://127.0.0.1:{(self.state / 'published-port').read_text()}"

    @contextlib.contextmanager
    def forward(self, ip: str, port: int) -> Iterator[str]:
        """A loopback URL for a pod's or a Service's address."""

        def connect(_: socket.socket) -> socket.socket:
            connection = self._connect_to_relay()
            connection.sendall(f"{ip} {port}\n".encode())
            return connection

        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            relay.serve(listener, connect)
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                with contextlib.suppress(OSError):
                    listener.shutdown(socket.SHUT_RDWR)  # wakes the thread in accept()

    def signal(self, node: str, container_id: str, number: Signals, process: str = "") -> None:
        """Signal a container's PID 1, or its processes whose command line holds `process`.

        It is sent from the node, since PID 1 ignores SIGSTOP and SIGKILL from its own namespace.
        """
        on_node = functools.partial(self.on_node, node=node)
        tasks = (line.split() for line in on_node("ctr", "-n", "k8s.io", "tasks", "list").splitlines())
        pids = [task[1] for task in tasks if task[0] == container_id and task[2] == "RUNNING"]
        if pids and process:
            listed = on_node("bash", "-c", _LIST_PROCESSES, "-", pids[0]).splitlines()
            pids = [pid for pid, _, command in (line.partition(" ") for line in listed) if process in command]
        if not pids:
            raise SandboxError(f"no running process {process!r} in container {container_id}")
        on_node("bash", "-c", 'kill -s "$@"', "-", number.name.removeprefix("SIG"), *pids)

    def _add_aliases(self, image: str) -> None:
        for alias in images.ALIASES.get(image, ()):
            for node in self.nodes():
                tag = ("images", "tag", "--force", images.REFERENCES[image], alias)
                self.on_node("ctr", "-n", "k8s.io", *tag, node=node)

    def _check_is_as_asked(self, nodes: int) -> None:
        count, version = len(self.nodes()), self.kubectl.server_version()
        if count < nodes or (os.environ.get("KUBERNETES_VERSION") or version) != version:
            raise SandboxError(
                f"the cluster {self.name!r} is up with NODES={count} KUBERNETES_VERSION={version}. "
                f"Remove it first: make down SANDBOX={self.name}"
            )

    def _check_can_be_cut(self, node: str) -> None:
        if node not in (others := self.nodes()[1:]):
            remedy = f"choose from {', '.join(others)}" if others else "start the cluster with NODES=3"
            raise SandboxError(f"{node!r} is not a node that can be cut off: {remedy}")

    @abc.abstractmethod
    def is_up(self) -> bool: ...

    @abc.abstractmethod
    def on_node(self, *argv: str | Path, node: str = "") -> str:
        """Run a program as the root of a node, by default the first."""

    @abc.abstractmethod
    def kubelet_stopped(self, node: str) -> contextlib.AbstractContextManager[None]: ...

    @abc.abstractmethod
    def dns_stopped(self) -> contextlib.AbstractContextManager[None]: ...

    @abc.abstractmethod
    def load(self, image: str, source: Path = CHECKOUT) -> str:
        """Build tandem or one of `images.REFERENCES`, and load it on every node. Returns its name.

        For tandem, `source` may be the files of another commit.
        """

    @abc.abstractmethod
    def _install(self) -> None: ...

    @abc.abstractmethod
    def _start(self, owner: Path | None, nodes: int) -> None: ...

    @abc.abstractmethod
    def _remove(self) -> None: ...

    @abc.abstractmethod
    def _connect_to_relay(self) -> socket.socket: ...
