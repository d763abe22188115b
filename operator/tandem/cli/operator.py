"""`tandem operator`."""

import argparse
import asyncio
import logging
import sys

from tandem.controller.cluster import Cluster, ClusterError
from tandem.controller.main import operate
from tandem.render.image import TandemImage


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--image", required=True, help="Tandem's image, for the sidecars and routers")
    parser.add_argument("--image-pull-policy", choices=("Always", "IfNotPresent", "Never"))
    parser.add_argument(
        "--image-pull-secret",
        action="append",
        default=[],
        metavar="NAME",
        help="a Secret for pulling that image, in each service's namespace; may be repeated",
    )
    parser.add_argument("-n", "--namespace", help="serve only this namespace; default: all")
    parser.add_argument("--health-port", type=int, metavar="PORT", help="serve /healthz on this port")
    parser.add_argument("--log-level", choices=("debug", "info", "warning", "error"), default="info")
    parser.add_argument("--kubeconfig", metavar="FILE", help="default: as kubectl, or the pod's account")
    parser.add_argument("--context", help="the kubeconfig's context to use")


def run(args: argparse.Namespace) -> int:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    # Only ours: kopf logs a line for each event, and httpx for each poll.
    logging.getLogger("tandem").setLevel(args.log_level.upper())
    try:
        asyncio.run(_run(args))
    except ClusterError as error:
        print(f"tandem operator: {error}", file=sys.stderr)
        return 1
    return 0


async def _run(args: argparse.Namespace) -> None:
    image = TandemImage(args.image, args.image_pull_policy, tuple(args.image_pull_secret))
    # An empty host would mean loopback to kopf.
    liveness = f"http://0.0.0.0:{args.health_port}/healthz" if args.health_port else None
    cluster = await Cluster.connect(args.kubeconfig, args.context)
    try:
        await operate(cluster, image, args.namespace or None, liveness)
    finally:
        await cluster.close()
