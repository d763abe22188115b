"""Streams of real vLLM go on from another pod, on loopback. EVERY_CUT=1 cuts them after every event.

The tests share two engines, since one takes a minute to start. The one that kills an engine comes last.
"""

import pytest

from tests.contract.engines import core_of
from tests.support.dataplane import until
from tests.support.resume import scenes
from tests.support.resume.cases import ONE_OF_EACH_ROUTE, REFUSED, RESUMED
from tests.support.resume.servers import vllms
from tests.support.resume.service import serve
from tests.support.specs import MODEL
from tests.support.tenants import counted, mixed_run
from tests.vllm.service import MARKS

pytestmark = MARKS

# With `stop`, a cut just after `</think>` is refused. A busy engine merges events, so any cut may fall there.
NEAR_A_MARKER = "thinking_and_stop_string"
CERTAIN = {name: case for name, case in RESUMED.items() if name != NEAR_A_MARKER}


@pytest.fixture(scope="module")
def servers():
    """The first can be a prefill engine too."""
    with vllms("prefill", "decode") as servers:
        yield servers


@pytest.fixture(scope="module")
def service(tmp_path_factory, servers):
    with serve(tmp_path_factory.mktemp("resume"), "vllm", *servers) as service:
        yield service


@pytest.fixture(scope="module")
def uncut(service):
    return scenes.Uncut(service)


@pytest.mark.parametrize("name", RESUMED)
def test_a_cut_stream_gives_the_engines_uncut_answer(service, uncut, name):
    scenes.recording_is_invisible(service, RESUMED[name], uncut[name])
    scenes.cuts_change_nothing(service, RESUMED[name], uncut[name], may_be_refused=name == NEAR_A_MARKER)


@pytest.mark.parametrize("name", REFUSED)
def test_a_stream_that_could_go_on_wrongly_ends_with_an_error(service, name):
    scenes.cut_ends_with_an_error(service, REFUSED[name])


def test_the_tokens_counted_are_those_that_clients_were_told(service):
    before = counted([service.front])[::2]
    totals = mixed_run(service.front, MODEL, {})
    until(lambda: counted([service.front])[::2] == (before[0] + totals[0], before[1] + totals[1]))


def test_a_stream_that_was_handed_over_also_outlives_a_cut(tmp_path, servers, uncut):
    with serve(tmp_path, "vllm", servers[0], *servers) as service:
        scenes.drain_and_then_cut_change_nothing(service, CERTAIN, uncut)


def test_streams_outlive_a_frozen_engine(tmp_path, servers, uncut):
    with serve(tmp_path, "vllm", *servers) as service:
        pod = service.sidecars[0]
        with scenes.streams_outlive(service, pod, CERTAIN, uncut):
            service.freeze(pod, core_of(pod.server.process))


def test_streams_whose_kv_came_from_a_prefill_pool_go_on(tmp_path, servers, uncut):
    with serve(tmp_path, "vllm", servers[1], servers[1], prefill=servers[0]) as service:
        pod = service.sidecars[0]
        with scenes.streams_outlive(service, pod, ONE_OF_EACH_ROUTE, uncut):
            assert pod.handoffs("transferred") == len(ONE_OF_EACH_ROUTE)
            pod.cutter.drop()


def test_streams_outlive_a_killed_engine(tmp_path, servers, uncut):
    with serve(tmp_path, "vllm", *servers) as service:
        pod = service.sidecars[0]
        with scenes.streams_outlive(service, pod, CERTAIN, uncut):
            service.kill(pod)
