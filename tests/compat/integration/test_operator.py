"""The operator takes over what a release's operator left on a real API server."""

import json

import pytest

from sandbox.process import wait_until
from tests.compat import processes
from tests.compat.offline import services_in
from tests.compat.release import RELEASES, each_entry, each_release, lost
from tests.support.commands import tandem
from tests.support.controller import operator_process


@pytest.fixture
def op(api_server, tmp_path):
    with operator_process(api_server, tmp_path) as operator:
        yield operator


@each_release
def test_the_api_server_accepts_every_manifest(release, kubectl):
    accepted = kubectl("create", "--dry-run=server", "--validate=strict", "-oname", "-f", release.manifests)

    assert accepted.count("inferenceservice.") == sum(
        len(services_in(path)) for path in release.manifests.iterdir()
    )


def test_routes_and_metrics_remain(op):
    op.create("qwen")
    now = processes.operator_pages(op)

    for release in RELEASES:
        assert lost(release.read("operator"), now, release.commit) == []


@each_entry("stored")
def test_workloads_are_made_from_the_frozen_revisions(release, key, op):
    op.catch_up()  # it has started
    with op.stopped():
        stored = restore(op.kubectl, release.read("stored")[key])

    # The first replica of each pool: groups may wait for each other, and no pod starts here.
    firsts = {each["metadata"]["labels"]["tandem.dev/role"]: each for each in reversed(stored["workloads"])}
    for then in firsts.values():
        kind, name = then["kind"], then["metadata"]["name"]
        now = wait_until(lambda: op.kubectl.find(kind, name), f"{kind} {name}")  # noqa: B023
        # The API server fills in defaults, so compare with what it makes of the old workload.
        copy = json.dumps(then | {"metadata": {"name": "copy"}})
        defaulted = json.loads(op.kubectl("create", "--dry-run=server", "-ojson", "-f-", stdin=copy))
        assert now["spec"]["template"] == defaulted["spec"]["template"]
    op.catch_up()
    frozen = {each["metadata"]["name"]: each["data"] for each in processes.frozen_revisions(op, key)}
    assert frozen == {each["metadata"]["name"]: each["data"] for each in stored["revisions"]}


def restore(kubectl, stored):
    """Creates the service and its revisions, as if it had rolled out. Returns them with the new UID."""

    def create(recorded):
        kept = {key: recorded["metadata"].get(key) for key in ("name", "labels", "annotations")}
        metadata = kept | {"ownerReferences": recorded["metadata"].get("ownerReferences")}
        return json.loads(
            kubectl("create", "-ojson", "-f-", stdin=json.dumps(recorded | {"metadata": metadata}))
        )

    old = stored["service"]["metadata"]
    new = create(stored["service"])["metadata"]
    text = json.dumps(stored).replace(old["uid"], new["uid"]).replace(old["namespace"], new["namespace"])
    stored = json.loads(text)
    status = stored["service"]["status"] | {"rollout": None}
    for revision in stored["revisions"]:
        create({"apiVersion": "apps/v1"} | revision | {"kind": "ControllerRevision"})
        status[revision["data"]["role"]]["currentRevision"] = revision["data"]["revision"]
    kubectl.patch("tdm", new["name"], {"status": status}, "status")
    return stored


@each_entry("stored")
def test_the_history_lists_the_revisions_that_a_release_stored(release, key, kubectl):
    stored = restore(kubectl, release.read("stored")[key])

    (entry,) = json.loads(tandem(kubectl, "history", key, "-o", "json").stdout)["entries"]

    frozen = [each["data"] for each in stored["revisions"]]
    assert entry["revisions"] == {each["role"]: each["revision"] for each in frozen}
    assert (entry["outcome"], entry["engineVersion"]) == ("Completed", frozen[0]["engineVersion"])
