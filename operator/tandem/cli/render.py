"""`tandem render`: the objects that the operator would apply, as YAML or JSON."""

import argparse
import itertools
import json
import textwrap
from collections.abc import Iterator, Sequence

from pydantic import ValidationError

from tandem import __version__
from tandem.api.endpoint import Endpoint
from tandem.api.service import Service
from tandem.api.status import Status
from tandem.cli import installation
from tandem.cli.files import manifests, output
from tandem.kube.objects import Object
from tandem.kube.ownership import with_owner_and_hash
from tandem.plan.endpoint.table import offer_for, table_for
from tandem.plan.rollout.target import pool_size
from tandem.render.budgets import budgets
from tandem.render.endpoint import endpoint_children
from tandem.render.image import TandemImage
from tandem.render.pool import freeze, workloads
from tandem.render.shared import shared


def configure(parser: argparse.ArgumentParser) -> None:
    manifests.add_arguments(parser)
    parser.add_argument("-o", "--output", choices=("yaml", "json"), default="yaml")
    parser.add_argument("-n", "--namespace", help="for services that state none (default: default)")
    parser.add_argument(
        "--image",
        default=f"tandem:{__version__}",
        help="the image of routers and sidecars (default: %(default)s)",
    )
    installation.add_registry_prefix(parser)


def run(args: argparse.Namespace) -> int:
    loaded = manifests.load(args.files, args.namespace, args.recursive)
    manifests.report(loaded.findings)
    if not loaded.valid:
        return 1
    image = TandemImage(args.image, registry_prefix=args.registry_prefix)
    of_services = (
        child
        for each in loaded.manifests
        if each.service
        for child in _children(each.service, _status(each.document.value), image)
    )
    endpoints = (each.endpoint for each in loaded.manifests if each.endpoint)
    children = itertools.chain(
        of_services, *(_of_endpoint(each, loaded.manifests, image) for each in endpoints)
    )
    if args.output == "json":
        _print_list(children)
        return 0
    output.print_yaml(children)
    return 0


def _print_list(children: Iterator[Object]) -> None:
    """One at a time, since replicas on several nodes are objects of their own, however many there are."""
    print('{\n  "apiVersion": "v1",\n  "kind": "List",\n  "items": [', end="")
    for index, child in enumerate(children):
        print(",\n" if index else "\n", textwrap.indent(json.dumps(child, indent=2), " " * 4), sep="", end="")
    print("\n  ]\n}")


def _status(resource: Object) -> Status:
    """A file's status may have been typed by hand. Loading has warned of one that cannot be read."""
    try:
        return Status.of(resource)
    except ValidationError:
        return Status()


def _children(service: Service, status: Status, image: TandemImage) -> Iterator[Object]:
    pools = (
        workloads(freeze(service, role, image), pool_size(service, status, role)) for role in service.roles
    )
    children = itertools.chain(shared(service, image), budgets(service, service.roles), *pools)
    # Only a service that was read from a cluster has a UID, and so can own anything.
    return (with_owner_and_hash(child, service) for child in children) if service.uid else children


def _of_endpoint(endpoint: Endpoint, given: Sequence[manifests.Manifest], image: TandemImage) -> list[Object]:
    """It serves the services that were given with it. The earlier one keeps a name."""
    offers = [
        offer_for(each.service, each.document.value["metadata"].get("labels") or {}, f"{number:09}")
        for number, each in enumerate(given)
        if each.service and each.service.namespace in endpoint.namespaces
    ]
    table = table_for(endpoint, offers)
    children = endpoint_children(endpoint, image, table.services, table.extra_routes)
    return (
        [with_owner_and_hash(child, endpoint.front) for child in children] if endpoint.front.uid else children
    )
