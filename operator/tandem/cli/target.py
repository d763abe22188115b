"""The arguments by which a command names a service in a cluster. They are kubectl's."""

import argparse
import contextlib
from collections.abc import AsyncIterator

from tandem.controller.cluster import Cluster
from tandem.plan.objects import Key


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", type=_name, help="the InferenceService")
    parser.add_argument("-n", "--namespace", help="default: the context's")
    parser.add_argument("--context", help="the kubeconfig's context to use")
    parser.add_argument("--kubeconfig", metavar="FILE", help="default: $KUBECONFIG, or ~/.kube/config")
    parser.add_argument("-o", "--output", choices=("text", "json"), default="text")


@contextlib.asynccontextmanager
async def connected(args: argparse.Namespace) -> AsyncIterator[tuple[Cluster, Key]]:
    cluster = await Cluster.connect(args.kubeconfig, args.context)
    try:
        yield cluster, Key(args.namespace or cluster.namespace, args.name)
    finally:
        await cluster.close()


def _name(text: str) -> str:
    name = text.rpartition("/")[2]  # as `kubectl get -o name` prints it
    if not name.strip("."):
        raise argparse.ArgumentTypeError("give the name of an InferenceService")
    return name
