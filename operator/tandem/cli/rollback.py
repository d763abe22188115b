"""`tandem rollback`: put an earlier spec back."""

import argparse
import sys

from tandem.cli.cluster import remote, target
from tandem.kube.client import ClusterError
from tandem.kube.kinds import INFERENCE_SERVICE
from tandem.kube.objects import Object, annotations
from tandem.plan.diff import changed_fields
from tandem.plan.rollback import CannotRollBack, plan_rollback, undo_warning
from tandem.validate.check import check


def configure(parser: argparse.ArgumentParser) -> None:
    target.configure(parser)
    parser.add_argument(
        "--to",
        type=int,
        metavar="N",
        help="an entry of tandem history. Default: the last other one that completed",
    )


def run(args: argparse.Namespace) -> int:
    return target.show("rollback", args, _roll_back(args), _as_text)


def _as_text(done: Object) -> str:
    subject = f"{done['namespace']}/{done['name']}"
    if done["changes"] == []:
        return f"{subject} has the spec of entry {done['to']} already"
    fields = f", which changes {', '.join(done['changes'])}" if done["changes"] else ""
    return f"{subject}: back to the spec of entry {done['to']}{fields}; {target.follow_hint(done)}"


async def _roll_back(args: argparse.Namespace) -> Object:
    async with target.connected(args) as (cluster, key):
        service = await remote.get_service(cluster, key)
        if service["spec"].get("paused"):
            raise ClusterError(f"{key} is paused; set spec.paused to false first")
        try:
            rollback = plan_rollback(service, await remote.read_history(cluster, service), args.to)
        except CannotRollBack as error:
            raise ClusterError(f"{key}: {error}") from None
        patch = [
            # Not its resourceVersion, which each write of status changes.
            {"op": "test", "path": "/metadata/generation", "value": service["metadata"]["generation"]},
            {"op": "replace", "path": "/spec", "value": rollback.resource["spec"]},
            {"op": "add", "path": "/metadata/annotations", "value": annotations(rollback.resource)},
        ]
        await cluster.call(
            "PATCH",
            INFERENCE_SERVICE.path(*key),
            patch,
            query={"fieldManager": "tandem-rollback"},
            content_type="application/json-patch+json",
        )
    warning = undo_warning(service)
    if warning and args.output == "text":
        print(f"warning: {warning}", file=sys.stderr)
    before, after = check(service).draft, check(rollback.resource).draft
    return {
        "name": key.name,
        "namespace": key.namespace,
        "to": rollback.entry.number,
        "changes": changed_fields(before, after) if before and after else None,
        "warnings": [warning] if warning else [],
    }
