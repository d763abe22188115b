"""The commands behind the Makefile. docs/internals/sandbox.md describes them."""

import argparse
import os
import signal
import sys

from sandbox import demo
from sandbox.cluster import choice
from sandbox.cluster.base import Cluster
from sandbox.cluster.namespace import Namespace
from sandbox.install import programs
from sandbox.process import SandboxError, say


def _running(name: str) -> Cluster:
    if (cluster := choice.existing(name)) and cluster.is_up():
        return cluster
    raise SandboxError(f"no cluster {name!r} is up. Start one: make up NODES=3")


def _down(name: str) -> None:
    if cluster := choice.existing(name):
        cluster.down()
        say(f"The cluster {name!r} is gone")
    else:
        say(f"No cluster {name!r} is up")


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m sandbox", description="Tandem on one machine, with no GPU."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for command, text in (
        ("demo", "start a cluster, serve a model, freeze its engine, and clean up"),
        ("up", "start the cluster named by $SANDBOX with a model in it, and keep it"),
    ):
        starter = commands.add_parser(command, help=text)
        starter.add_argument("--engine", choices=demo.MANIFESTS, default="llamacpp")
        starter.add_argument("--nodes", type=int, default=1)
    commands.add_parser("cut", help="drop every packet to or from a node").add_argument("node")
    commands.add_parser("join", help="undo a cut").add_argument("node")
    commands.add_parser("freeze", help="stop a service's decode engine with SIGSTOP").add_argument("service")
    commands.add_parser("down", help="remove the cluster named by $SANDBOX")
    commands.add_parser("helm", help="run the sandbox's Helm").add_argument("rest", nargs=argparse.REMAINDER)
    commands.add_parser("actionlint", help="check workflows").add_argument("rest", nargs="+")
    arguments = parser.parse_args()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _interrupt)
    name = os.environ.get("SANDBOX") or "tandem"
    try:
        if arguments.command == "demo":
            demo.run(arguments.engine, arguments.nodes)
        elif arguments.command == "up":
            demo.up(name, arguments.engine, arguments.nodes)
        elif arguments.command == "cut":
            _running(name).cut(arguments.node)
        elif arguments.command == "join":
            _running(name).join(arguments.node)
        elif arguments.command == "freeze":
            demo.freeze(Namespace(_running(name), "default"), arguments.service)
        elif arguments.command == "helm":
            os.execv(programs.clients() / "helm", ["helm", *arguments.rest])
        elif arguments.command == "actionlint":
            os.execv(programs.actionlint(), ["actionlint", *arguments.rest])
        else:
            _down(name)
    except SandboxError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _interrupt(*_: object) -> None:
    # Once only: a second Ctrl-C must not cut the clean-up short.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


if __name__ == "__main__":
    sys.exit(main())
