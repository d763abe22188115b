"""The operator survives API server faults. No test here restarts its process."""

import collections
import itertools
from urllib.parse import parse_qs, urlsplit

import pytest

from sandbox.process import wait_until
from tests.support.rendering import manifest
from tests.support.specs import endpoint
from tests.support.status import event_reasons, wait_reason
from tests.support.wiretap import refusal, watch_error

REQUESTS = "tandem_operator_api_requests_total"


def is_watch(call, plural=""):
    return f"{plural}?" in call.url and "watch=true" in call.url


def assert_watches_work(op, name):
    """Both kinds of watch work: kopf's of services, and ours of children."""
    op.kubectl.patch("tdm", name, {"spec": {"health": {"stallTimeout": "11s"}}})
    wait_until(lambda: op.kubectl.condition(name, "Ready"), "the edit's status")
    op.kubectl("delete", "service", name)
    wait_until(lambda: op.kubectl.find("service", name), "the Service")


@pytest.mark.alone
def test_the_api_server_is_killed_and_comes_back(api_server, op, name):
    op.create(name)
    engines = op.fingerprint(name, "deployments")

    with api_server.killed():
        wait_until(lambda: op.metric("tandem_operator_failing_watches"), "the watches to fail")
        assert op.page("/healthz").status_code == 200

    assert_watches_work(op, name)
    wait_until(lambda: not op.metric("tandem_operator_failing_watches"), "every watch")
    assert op.fingerprint(name, "deployments") == engines


@pytest.mark.parametrize(
    ("paused", "late"),
    [(False, False), (True, False), (True, True)],
    ids=["with children", "with none", "that only kopf has heard of"],
)
def test_a_service_deleted_while_the_watches_were_expired_is_forgotten(op, name, paused, late):
    if late:
        op.tap.held.clear()
        op.tap.holds = lambda call: is_watch(call, "inferenceservices") and "timeoutSeconds" in call.url
        op.tap.cut()
        op.tap.is_down = False
        wait_until(lambda: op.tap.held, "our own watch to be held")
    op.kubectl.apply(manifest({"name": name}, paused=paused))
    wait_until(lambda: op.metric("tandem_service_condition", service=name), "its metrics")
    op.tap.cut()
    op.kubectl("annotate", f"tdm/{name}", "example.com/poke=1")  # a version that no watch has seen
    last = int(op.kubectl.get("tdm", name)["metadata"]["resourceVersion"])
    op.kubectl("delete", "tdm", name)
    wait_until(lambda: not op.children(name), "the children to go")

    def compacted(call):
        query = parse_qs(urlsplit(call.url).query)
        if is_watch(call, "inferenceservices") and int(query["resourceVersion"][0]) <= last:
            return watch_error(410)
        return None

    op.tap.calls.clear()
    op.tap.answer, op.tap.holds, op.tap.is_down = compacted, lambda call: False, False

    wait_until(lambda: not op.metric("tandem_service_condition", service=name), "its metrics to go")
    op.catch_up()
    assert any("inferenceservices?" in call.url and not is_watch(call) for call in op.tap.calls)
    assert not [call for call in op.tap.writes(f"/{name}") if "/status" not in call.url]


@pytest.mark.parametrize(
    ("plural", "child"), [("inferenceservices", "history"), ("inferenceendpoints", "settings")]
)
def test_no_child_is_made_again_while_its_owners_deletion_is_unseen(op, name, plural, child):
    owner = manifest({"name": name}) if plural == "inferenceservices" else endpoint(name)
    owner["metadata"]["finalizers"] = ["example.com/hold"]
    op.kubectl.apply(owner)
    wait_until(lambda: op.kubectl.get(plural, name).get("status"), "its children")
    op.catch_up()
    op.tap.held.clear()
    op.tap.holds = lambda call: is_watch(call, plural)
    op.tap.cut()
    op.tap.is_down = False
    wait_until(lambda: op.tap.held, "the watch to be held")

    op.kubectl("delete", plural, name, "--wait=false")
    op.tap.calls.clear()
    op.kubectl("delete", "configmap", f"{name}-{child}")
    wait_until(
        lambda: op.tap.writes(f"/{name}") or any(f"{plural}/{name}" in call.url for call in op.tap.calls),
        "a write, or a look at the owner",
    )
    op.tap.mend()
    op.catch_up()
    op.kubectl.patch(plural, name, {"metadata": {"finalizers": None}})

    assert not op.tap.writes(f"/{name}-{child}")


def test_an_error_inside_every_watch_is_survived(op, name):
    op.create(name)
    op.tap.cut()
    op.tap.answer, op.tap.is_down = lambda call: watch_error(500) if is_watch(call) else None, False

    wait_until(lambda: "WatchingError" in op.log(), "kopf to give up")
    op.tap.mend()

    assert_watches_work(op, name)


def test_every_call_is_retried_after_429(op, name):
    tries = collections.defaultdict(list)

    def throttle(call):
        # The Service is refused more often than one call is tried.
        times = tries[call.method, call.url.partition("resourceVersion")[0]]
        times.append(call.time)
        most = 5 if call.method == "PATCH" and f"/services/{name}?" in call.url else 1
        wait = "2" if "/status" in call.url else "0"
        return refusal(429, **{"Retry-After": wait}) if len(times) <= most else None

    op.tap.cut()
    op.tap.answer, op.tap.is_down = throttle, False

    op.create(name)

    assert not op.kubectl.condition(name, "Stalled")
    assert op.kubectl.find("service", name)
    wait_until(lambda: event_reasons(op.kubectl, name).count("NewRevision") == 1, "the Event")
    (times,) = (times for (_, url), times in tries.items() if f"/{name}/status" in url)
    assert times[1] - times[0] > 1.9


def test_a_status_that_conflicts_with_an_edit_is_rebuilt(op, name):
    conflicts = op.metric(REQUESTS, method="PATCH", status="409")
    op.tap.holds = lambda call: f"/{name}/status" in call.url
    op.kubectl.apply(manifest({"name": name}))
    wait_until(lambda: any(f"/{name}/status" in call.url for call in op.tap.held), "the first status")

    op.kubectl.patch("tdm", name, {"spec": {"decode": {"replicas": 2}}})
    op.tap.mend()

    wait_until(lambda: op.kubectl.get("tdm", name)["status"].get("decode", {}).get("replicas") == 2, "both")
    assert op.metric(REQUESTS, method="PATCH", status="409") > conflicts
    assert op.kubectl.get("tdm", name)["spec"]["decode"]["replicas"] == 2


def test_a_revoked_token_is_replaced_from_its_file(op, name):
    op.create(name)
    # Replacing the account revokes its tokens, and the Roles go by its name.
    op.kubectl("delete", "serviceaccount", op.account)
    op.kubectl("create", "serviceaccount", op.account)
    token = op.kubectl("create", "token", op.account).strip()

    def refused():
        op.tap.cut()  # a watch is authenticated only when it begins
        op.tap.is_down = False
        return op.metric(REQUESTS, status="401")

    wait_until(refused, "the old token to be refused", interval=3)
    op.token_file.write_text(token)

    assert_watches_work(op, name)


def test_a_foreground_deletion_ends_though_the_operator_repairs_children(op, name):
    op.create(name, prefill={})

    op.kubectl("delete", "tdm", name, "--cascade=foreground", "--wait=false")

    wait_until(lambda: not op.kubectl.find("tdm", name), "the service to go")
    op.catch_up()
    assert not op.children(name)


def test_broken_services_do_not_block_others_and_recover(op, name):
    failing, hanging, invalid = (f"{name}-{fault}" for fault in ("failing", "hanging", "invalid"))
    op.tap.answer = lambda call: refusal(500) if call.method == "PATCH" and failing in call.url else None
    op.tap.holds = lambda call: hanging in call.url
    op.kubectl.apply(
        manifest({"name": failing}),
        manifest({"name": hanging}),
        manifest({"name": invalid}, decode={"args": ["--port", "1"]}),
    )
    wait_until(lambda: len(op.tap.writes(failing)) >= 4, "some tries")

    op.create(name)

    wait_reason(op.kubectl, invalid, "Stalled", "InvalidSpec")
    assert op.metric("tandem_operator_failing_services") >= 1
    assert op.metric("tandem_operator_reconciles_total", result="error") >= 3
    warning = next(each for each in op.records() if each.get("service") == failing)
    assert (warning["level"], warning["namespace"]) == ("warning", op.kubectl.namespace)
    times = [call.time for call in op.tap.writes(failing)]
    assert max(later - earlier for earlier, later in itertools.pairwise(times)) > 0.4  # it backs off

    op.tap.mend()
    for each in (failing, hanging):
        op.kubectl.wait_condition(each, "Reconciling")
    wait_until(lambda: not op.metric("tandem_operator_failing_services"), "no failing service")
