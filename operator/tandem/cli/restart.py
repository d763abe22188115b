"""`tandem restart`: roll a service's engines, as an edit would."""

import argparse
from datetime import UTC, datetime

from tandem.api import names
from tandem.cli.cluster import remote, target
from tandem.kube.client import ClusterError
from tandem.kube.objects import Object


def configure(parser: argparse.ArgumentParser) -> None:
    target.configure(parser)
    parser.add_argument("--pool", choices=names.ROLES, help="only this pool. Default: both")


def run(args: argparse.Namespace) -> int:
    return target.show("restart", args, _restart(args), _as_text)


def _as_text(done: Object) -> str:
    pools = " and ".join(done["pools"])
    return f"{done['namespace']}/{done['name']}: restarting {pools}; {target.follow_hint(done)}"


async def _restart(args: argparse.Namespace) -> Object:
    async with target.connected(args) as (cluster, key):
        spec = (await remote.get_service(cluster, key))["spec"]
        pools = [role for role in names.ROLES if role in spec and args.pool in (None, role)]
        if not pools:
            raise ClusterError(f"{key} has no {args.pool} pool")
        if spec.get("paused"):
            raise ClusterError(f"{key} is paused; set spec.paused to false first")
        annotation = names.restart_annotation(args.pool) if args.pool else names.RESTART_ANNOTATION
        value = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        await remote.annotate(cluster, key, {annotation: value}, "tandem-restart")
    return {"name": key.name, "namespace": key.namespace, "pools": pools, "annotations": {annotation: value}}
