"""The InferenceEndpoint: its checks, its table of names, and what it renders."""

import json

import pytest
import yaml

from tandem.api import crd, names
from tandem.bundle import folder
from tandem.cli import main
from tandem.plan.endpoint.table import offer_for, table_for
from tandem.render.revision import revision
from tandem.state import read_settings
from tandem.validate.check import check
from tandem.validate.endpoint import check_endpoint
from tests.support.rendering import container, manifest, pod, service
from tests.support.specs import endpoint

KEYS = {"apiKeySecret": {"name": "keys"}}


def offer(name, created, labels=None, **model):
    own = check(manifest({"name": name}, model={"uri": f"pvc://claim/{name}"} | model)).service
    return offer_for(own, labels or {}, created)


def table(*offers, **spec):
    return table_for(check_endpoint(endpoint(**spec))[0], offers)


def test_the_committed_crd_is_current():
    assert (folder("crds") / f"{names.ENDPOINT_PLURAL}.{names.GROUP}.yaml").read_text() == crd.text(
        names.ENDPOINT_KIND
    )


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"namespace": ["a"]}, "spec.namespace: is not a known field; did you mean namespaces?"),
        ({"namespaces": ["A b"]}, "spec.namespaces[0]"),
        ({"selector": {"tier": "public"}}, "matchLabels"),
        ({"selector": {"matchLabels": {"a b": "c"}}}, "spec.selector.matchLabels.a b"),
        ({"selector": {"matchExpressions": [{"key": "a", "operator": "In"}]}}, "list at least one"),
        ({"router": {"policy": "prefix"}}, "spec.router.policy"),
        ({"router": {"maxRequestSize": 1}}, "spec.router.maxRequestSize"),
        ({"expose": {"cors": {"origins": ["HTTP://a/"]}}}, "write http://a"),
        ({"name": "Not A Name"}, "metadata.name"),
    ],
)
def test_a_mistake_is_named(spec, words):
    made, faults = check_endpoint(endpoint(**spec))
    assert (made, words in "\n".join(map(str, faults))) == (None, True)


def test_an_endpoint_needs_no_spec():
    made, faults = check_endpoint(endpoint() | {"spec": None})
    assert (made.namespaces, faults) == (["default"], [])


def test_the_older_service_keeps_a_name_and_the_other_its_own():
    new = offer("new", "2026-02", aliases=["chat"], adapters=[{"name": "sql", "uri": "pvc://claim/sql"}])
    found = table(new, offer("old", "2026-01", aliases=["chat"]))
    assert [(each.host, each.models) for each in found.services] == [
        ("old.default.svc", ("old", "chat")),
        ("new.default.svc", ("new", "sql")),
    ]
    assert [each.to_json() for each in found.conflicts] == [
        {"model": "chat", "keptBy": "default/old", "refused": "default/new"}
    ]


@pytest.mark.parametrize(
    ("selector", "chosen"),
    [
        ({}, "abc"),
        ({"matchLabels": {"tier": "public"}}, "a"),
        ({"matchExpressions": [{"key": "tier", "operator": "NotIn", "values": ["public"]}]}, "bc"),
        ({"matchExpressions": [{"key": "tier", "operator": "Exists"}]}, "ab"),
        ({"matchExpressions": [{"key": "tier", "operator": "DoesNotExist"}]}, "c"),
    ],
)
def test_the_selector_is_kubernetes_own(selector, chosen):
    offers = offer("a", "1", {"tier": "public"}), offer("b", "2", {"tier": "inner"}), offer("c", "3")
    assert "".join(each.name for each in table(*offers, selector=selector).models) == chosen


def test_too_many_names_leave_the_newest_services_out():
    offers = [
        offer(f"s{n}", f"{n:03}", aliases=[f"{n}-{k}-{'x' * 900}" for k in range(60)]) for n in range(9)
    ]
    found = table(*offers)
    assert (len(found.services), found.left_out) == (6, 3)


def test_validate_and_render_know_the_kind(tmp_path, capsys):
    file = tmp_path / "all.yaml"
    file.write_text(yaml.safe_dump_all([endpoint(expose=KEYS), manifest(expose=KEYS)]))
    assert main(["validate", "-f", str(file), "-o", "json"]) == 0
    assert [each["name"] for each in json.loads(capsys.readouterr().out)["endpoints"]] == ["llm"]

    assert main(["render", "-f", str(file)]) == 0
    children = yaml.safe_load_all(capsys.readouterr().out)
    own = {each["kind"]: each for each in children if names.ENDPOINT_LABEL in each["metadata"]["labels"]}
    (upstream,) = read_settings(own["ConfigMap"]["data"]["settings.json"].encode()).services
    assert (upstream.host, upstream.asks_for_key) == ("qwen.default.svc", True)
    template = own["Deployment"]["spec"]["template"]
    assert own["Service"]["spec"]["selector"].items() <= template["metadata"]["labels"].items()
    assert names.SERVICE_LABEL not in template["metadata"]["labels"]
    assert {"--endpoint", "--api-keys"} <= set(template["spec"]["containers"][0]["args"])


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"tenants": [{"name": "a"}]}, "set spec.expose.apiKeySecret"),
        (
            {"tenants": [{"name": "a"}, {"name": "a"}], "expose": KEYS},
            "spec.tenants[1].name: a is listed twice",
        ),
        ({"tenants": [{"name": "a b"}], "expose": KEYS}, "spec.tenants[0].name"),
        ({"tenants": [{"name": "default", "weight": 0}]}, "spec.tenants[0].weight"),
        ({"tracing": {"endpoint": "collector:4318"}}, "spec.tracing.endpoint"),
        ({"tracing": {"endpoint": "http://collector:4317"}}, "usually 4318"),
    ],
)
def test_a_mistake_in_tenants_or_tracing_is_named(spec, words):
    checked = check(manifest(**spec))
    assert words in "\n".join(map(str, (*checked.errors, *checked.warnings)))


def test_tenants_and_tracing_restart_no_engine():
    more = {"tenants": [{"name": "a", "priority": 3}], "tracing": {"endpoint": "http://c:4318"}}
    assert revision(service(expose=KEYS, **more), "decode") == revision(service(expose=KEYS), "decode")


@pytest.mark.parametrize(
    ("engine", "option"),
    [
        ({"args": ["--scheduling-policy", "priority"]}, "priority=true"),
        ({"type": "sglang", "args": ["--enable-priority-scheduling"]}, "priority=highest"),
        (
            {
                "type": "sglang",
                "args": ["--enable-priority-scheduling", "--schedule-low-priority-values-first"],
            },
            "priority=lowest",
        ),
    ],
)
def test_a_sidecar_is_told_how_its_engine_reads_priorities(engine, option):
    assert option in container(pod("decode", engine=engine), "sidecar")["args"]
