"""`tandem operator`."""

import argparse
import re
import sys

import uvloop

from tandem import units
from tandem.api.base import DNS_LABEL
from tandem.cli import installation
from tandem.controller import logs
from tandem.controller.http import PortError
from tandem.controller.main import Operator, Options
from tandem.kube.client import Cluster, ClusterError
from tandem.kube.objects import Key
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
    installation.add_registry_prefix(parser)
    installation.add_monitoring(parser)
    parser.add_argument(
        "-n",
        "--namespace",
        action="append",
        default=[],
        type=_namespace,
        help="serve this namespace; may be repeated; default: all",
    )
    parser.add_argument(
        "--watch-nodes",
        action="store_true",
        help="read nodes, which takes a ClusterRole; default: only when serving all namespaces",
    )
    parser.add_argument("--leader-elect", action="store_true", help="work only while holding a Lease")
    parser.add_argument("--lease-name", type=_lease_name, metavar="NAME", help="default: tandem-operator")
    parser.add_argument(
        "--lease-namespace", type=_namespace, metavar="NAMESPACE", help="default: the pod's, or the context's"
    )
    parser.add_argument(
        "--lease-duration",
        type=_lease_duration,
        metavar="DURATION",
        help="how long a standby waits for a leader that stops renewing; default: 15s",
    )
    parser.add_argument("--health-port", type=_port, metavar="PORT", help="serve /healthz and /readyz here")
    parser.add_argument("--metrics-port", type=_port, metavar="PORT", help="serve /metrics here")
    parser.add_argument("--host", help="the address of those two ports; default: every address")
    parser.add_argument("--log-level", choices=("debug", "info", "warning", "error"), default="info")
    parser.add_argument("--log-format", choices=logs.FORMATS, help="default: json, but text on a terminal")
    parser.add_argument("--kubeconfig", metavar="FILE", help="default: as kubectl, or the pod's account")
    parser.add_argument("--context", help="the kubeconfig's context to use")


def run(args: argparse.Namespace) -> int:
    if not args.leader_elect and (args.lease_name or args.lease_namespace or args.lease_duration):
        return _fail("the --lease flags do nothing by themselves: add --leader-elect", 2)
    if args.health_port and args.health_port == args.metrics_port:
        return _fail("--health-port and --metrics-port are the same: give each its own", 2)
    logs.configure(args.log_level, args.log_format or ("text" if sys.stderr.isatty() else "json"))
    try:
        uvloop.run(_run(args))
    except (ClusterError, PortError) as error:
        return _fail(str(error), 1)
    return 0


async def _run(args: argparse.Namespace) -> None:
    cluster = await Cluster.connect(args.kubeconfig, args.context)
    lease = Key(args.lease_namespace or cluster.namespace, args.lease_name or "tandem-operator")
    options = Options(
        image=TandemImage(
            args.image, args.image_pull_policy, tuple(args.image_pull_secret), args.registry_prefix
        ),
        monitoring=installation.monitoring(args),
        namespaces=sorted(set(args.namespace)),
        watch_nodes=args.watch_nodes or not args.namespace,
        lease=lease if args.leader_elect else None,
        lease_duration=args.lease_duration or 15,
        host=args.host,
        health_port=args.health_port,
        metrics_port=args.metrics_port,
    )
    try:
        await Operator(cluster, options).run()
    finally:
        await cluster.close()


def _fail(message: str, code: int) -> int:
    print(f"tandem operator: {message}", file=sys.stderr)
    return code


def _namespace(text: str) -> str:
    if not re.fullmatch(DNS_LABEL, text):
        raise argparse.ArgumentTypeError(
            f"{text!r} is no namespace's name: give one name to a flag, in lower case"
        )
    return text


def _lease_name(text: str) -> str:
    if len(text) > 253 or not re.fullmatch(rf"{DNS_LABEL}(\.{DNS_LABEL})*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is no object's name: use a-z, 0-9, '-' and '.'")
    return text


def _lease_duration(text: str) -> int:
    seconds = units.seconds(text) if re.fullmatch(units.DURATION, text) else 0
    if seconds % 1 or not 2 <= seconds <= 3600:
        raise argparse.ArgumentTypeError(f"{text!r}: give whole seconds from 2s to 1h, such as 15s")
    return int(seconds)


def _port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r}: give a port from 1 to 65535")
    return int(text)
