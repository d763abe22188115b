"""The arguments by which a command names a service in a cluster. They are kubectl's."""

import argparse
import asyncio
import contextlib
import json
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, Final

from tandem.kube.client import Cluster, ClusterError
from tandem.kube.kinds import INFERENCE_SERVICE
from tandem.kube.objects import Key, Object, name_of

_COMPLETION_TIMEOUT: Final = 5.0  # seconds that a Tab may hold the shell


def configure(parser: argparse.ArgumentParser, *, needs_name: bool = True) -> None:
    description = "the InferenceService" + ("" if needs_name else "; leave it out for a list of all")
    name = parser.add_argument("name", metavar="NAME", type=_name, help=description)
    name.required = needs_name
    vars(name)["completer"] = _known_names  # where argcomplete looks
    parser.add_argument("-n", "--namespace", help="default: the context's")
    parser.add_argument("--context", help="the kubeconfig's context to use")
    parser.add_argument("--kubeconfig", metavar="FILE", help="default: $KUBECONFIG, or ~/.kube/config")
    parser.add_argument("-o", "--output", choices=("text", "json"), default="text")


@contextlib.asynccontextmanager
async def connected(args: argparse.Namespace) -> AsyncIterator[tuple[Cluster, Key]]:
    cluster = await Cluster.connect(args.kubeconfig, args.context)
    try:
        yield cluster, Key(args.namespace or cluster.namespace, args.name or "")
    finally:
        await cluster.close()


def show(
    command: str,
    args: argparse.Namespace,
    work: Coroutine[Any, Any, Object],
    as_text: Callable[[Object], str],
) -> int:
    """Runs a command that has one result, and prints that."""
    try:
        done = asyncio.run(work)
    except ClusterError as error:
        print(f"tandem {command}: {error}", file=sys.stderr)
        return 1
    print(json.dumps(done) if args.output == "json" else as_text(done))
    return 0


def follow_hint(done: Object) -> str:
    return f"follow it with tandem status {done['name']} -n {done['namespace']} --watch"


def _known_names(parsed_args: argparse.Namespace, **_: object) -> list[str]:
    async def ask() -> list[str]:
        async with asyncio.timeout(_COMPLETION_TIMEOUT), connected(parsed_args) as (cluster, key):
            pages = cluster.pages(INFERENCE_SERVICE.path(key.namespace), {})
            return [name_of(each) async for page in pages for each in page["items"]]

    try:
        return asyncio.run(ask())
    except (ClusterError, TimeoutError):
        return []


def _name(text: str) -> str:
    name = text.rpartition("/")[2]  # as `kubectl get -o name` prints it
    if not name.strip("."):
        raise argparse.ArgumentTypeError("give the name of an InferenceService")
    return name
