"""`tandem promote`: let a canary go on."""

import argparse

from tandem.api import names
from tandem.api.status import CanaryPhase, Status
from tandem.cli.cluster import remote, target
from tandem.kube.client import ClusterError
from tandem.kube.objects import Object, is_observed


def configure(parser: argparse.ArgumentParser) -> None:
    target.configure(parser)


def run(args: argparse.Namespace) -> int:
    return target.show("promote", args, _promote(args), _as_text)


def _as_text(done: Object) -> str:
    return f"{done['namespace']}/{done['name']}: the rollout goes on; {target.follow_hint(done)}"


async def _promote(args: argparse.Namespace) -> Object:
    async with target.connected(args) as (cluster, key):
        service = await remote.get_service(cluster, key)
        rollout = Status.of(service).rollout
        if not is_observed(service):
            raise ClusterError(f"{key}: {remote.NOT_OBSERVED}")
        if rollout and rollout.failure:
            raise ClusterError(f"{key} was rolled back; correct the spec, or try again with tandem restart")
        if not (rollout and rollout.canary):
            raise ClusterError(
                f"{key} has no canary; one starts with the next rollout if rollout.canary is set"
            )
        if rollout.canary.phase == CanaryPhase.PROMOTED:
            raise ClusterError(f"the canary of {key} is promoted already")
        changes = {names.PROMOTE_ANNOTATION: rollout.canary.id}
        await remote.annotate(cluster, key, changes, "tandem-promote")
    return {"name": key.name, "namespace": key.namespace, "annotations": changes}
