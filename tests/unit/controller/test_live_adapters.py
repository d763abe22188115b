"""`model.adapterLoading: live`, as the operator sees it."""

import pytest

from tandem.render.revision import kv_key
from tandem.state import AdapterState, Capability
from tests.support.planned_service import PlannedService
from tests.support.rendering import as_started, errors, pod, service

SQL, CHAT = {"name": "sql", "uri": "hf://org/sql"}, {"name": "chat", "uri": "pvc://models/chat"}


def live(*adapters):
    return {"model": {"uri": "pvc://models/base", "adapterLoading": "live", "adapters": list(adapters)}}


def report(planned, *phases, pods=None):
    wanted = zip(planned.settings.live_adapters, phases, strict=False)
    listed = tuple(
        AdapterState(each.name, each.version, phase, "no such file" * (phase == "failed"))
        for each, phase in wanted
    )
    planned.capabilities = (Capability.LIVE_ADAPTERS,)
    planned.adapters |= dict.fromkeys(pods or planned.states, listed)
    return planned.wait(1)


def test_adapters_shape_no_pod():
    assert pod(**live()) == pod(**live(SQL, CHAT))
    args, env = as_started(pod(**live(SQL)))
    assert "--enable-lora" in args and "--lora-modules" not in args
    assert env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] == "1"


def test_stating_the_default_changes_no_hash():
    model = {"uri": "hf://org/model", "adapters": [SQL]}
    assert kv_key(service(model=model)) == kv_key(service(model=model | {"adapterLoading": "start"}))


def test_a_sidecar_is_told_the_adapters_that_its_engine_starts_with():
    args, _ = as_started(pod(model={"uri": "hf://org/model", "adapters": [SQL]}), "sidecar")
    assert args[args.index("--adapter") + 1] == "sql"


def test_data_parallel_ranks_share_one_api_server():
    args, _ = as_started(pod(**live(), decode={"parallelism": {"data": 2}}))
    assert args[args.index("--api-server-count") + 1] == "1"


def test_another_uri_is_another_version():
    before, after = (service(**live(SQL | {"uri": uri})).live_adapters[0] for uri in ("hf://o/a", "hf://o/b"))
    assert before.version != after.version and after.location == "o/b"


def test_ready_waits_for_each_edit_and_a_failure_is_a_warning():
    planned = report(PlannedService(**live(SQL)), "loaded")
    assert planned.reason("Ready") == "Ready"
    assert planned.edit("ready", **live(SQL, CHAT)).reason("Ready") == "LoadingAdapters"
    assert report(planned, "loaded", "loading").reason("Ready") == "LoadingAdapters"

    assert report(planned, "loaded", "failed").reason("Ready") == "Ready"
    assert (
        "spec.model.adapters[1]: " in planned.warnings
        and "cannot load chat: no such file" in planned.warnings
    )

    assert planned.edit("ready", **live(SQL)).reason("Ready") == "LoadingAdapters"
    assert (report(planned, "loaded").reason("Ready"), planned.new_engines) == ("Ready", set())
    assert "adapters" not in planned.warnings


def test_an_old_pod_stays_until_its_successor_has_its_adapters():
    planned = report(PlannedService(**live(SQL)), "loaded").edit("loading", engine={"args": ["--seed=1"]})
    report(planned, "loading", pods=planned.new_engines).turn("ready", planned.new_engines)
    assert planned.old_engines

    assert not report(planned, "loaded").old_engines


@pytest.mark.parametrize(
    ("spec", "path"),
    [
        (live({"name": "a", "uri": "pvc://other/a"}), "model.adapters[0].uri"),
        (live({"name": "a", "uri": "s3://bucket/a"}), "model.adapters[0].uri"),
        (live({"name": "a", "uri": "oci://example.com/a:1"}), "model.adapters[0].uri"),
        (live({"name": "a", "uri": "pvc://models/../a"}), "model.adapters[0].uri"),
        (live() | {"engine": {"type": "sglang"}}, "model.adapterLoading"),
        (live() | {"engine": {"version": "0.10.0"}}, "model.adapterLoading"),
        (live() | {"engine": {"args": ["--api-server-count=2"]}}, "engine.args[0]"),
        (
            live() | {"engine": {"env": [{"name": "VLLM_ALLOW_RUNTIME_LORA_UPDATING", "value": "0"}]}},
            "engine.env[0]",
        ),
    ],
)
def test_what_could_not_be_loaded_live_is_refused(spec, path):
    assert [str(each).partition(":")[0] for each in errors(**spec)] == [f"spec.{path}"]
