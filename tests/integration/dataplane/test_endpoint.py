"""An endpoint's process in front of two services' routers."""

import contextlib
import json

import openai
import pytest

from tests.support.dataplane import Process, Rig, http, text_of, until
from tests.support.simulator import MODEL, expected_text
from tests.support.tenants import counted, give_keys, key_of

ASK = {"prompt": "a b", "max_tokens": 3}


class Platform(contextlib.ExitStack):
    """`open` asks for no key, and `closed` has the tenant `search`."""

    def __init__(self, folder):
        super().__init__()
        self.rigs = {}
        for name in ("open", "closed"):
            (folder / name).mkdir()
            rig = self.rigs[name] = self.enter_context(Rig(folder / name))
            rig.configure(model=MODEL, aliases=[name])
            rig.pod(token_seconds=0.01, env={"VLLM_ENABLE_RESPONSES_API_STORE": "1"})
            rig.router()
        give_keys(self.rigs["closed"], "search")
        self.front, self._settings = Process(self, folder, "endpoint"), folder / "settings.json"
        self.front.argv = ["router", "--endpoint", "--settings", self._settings]
        self.serve("open", "closed")
        self.front.start()
        for rig in self.rigs.values():
            rig.start()
        until(self.front.state)

    def serve(self, *names):
        services = [
            {
                "host": "127.0.0.1",
                "port": self.router(name).port,
                "models": [name],
                "asksForKey": name == "closed",
            }
            for name in names
        ]
        Rig.replace(self._settings, json.dumps({"services": services}))

    def router(self, name):
        return self.rigs[name].routers[0]

    def listed(self, key):
        with openai.OpenAI(base_url=f"{self.front.url}/v1", api_key=key, max_retries=0) as api:
            return [model.id for model in api.models.list()]

    def await_key_known(self):
        """A service that takes over a second to answer is left out, until it has once taken the key."""
        until(lambda: "closed" in self.listed("key-of-search"), "the endpoint knowing the key")


@pytest.fixture
def platform(tmp_path):
    with Platform(tmp_path) as made:
        yield made
        assert "Traceback" not in made.front.log()


def test_each_route_goes_to_its_models_service_with_the_clients_own_key(platform):
    front, messages = platform.front, [{"role": "user", "content": "a"}]
    for stream in (False, True):
        answer = front.post(ASK | {"model": "closed", "stream": stream}, headers=key_of("search"))
        assert text_of(answer) == expected_text("a b", 3)
    for path, body in (
        ("/v1/messages", {"messages": messages, "max_tokens": 2}),
        ("/tokenize", {"prompt": "a"}),
    ):
        assert front.post(body | {"model": "open"}, path).status_code == 200
    assert front.post(ASK | {"model": "closed"}).status_code == 401
    assert counted([platform.router("closed")], tenant="search")[2] == 6
    platform.await_key_known()
    assert (platform.listed("key-of-search"), platform.listed("other")) == (["closed", "open"], ["open"])
    assert [http.get(f"{front.url}/v1/models/{name}").status_code for name in ("open", "closed")] == [
        200,
        404,
    ]

    stored = front.post({"model": "closed", "input": "a"}, "/v1/responses", key_of("search")).json()["id"]
    url = f"{front.url}/v1/responses/{stored}"
    found = until(lambda: http.get(url, headers=key_of("search")).json().get("id"), "an answer in a second")
    assert (found, http.get(url).status_code) == (stored, 404)


def test_a_service_goes_and_comes_and_its_stream_goes_on(platform):
    front, body = platform.front, {"model": "open", "prompt": "a", "max_tokens": 300}
    with front.stream(body) as answer:
        platform.serve("closed")
        until(lambda: front.post(ASK | {"model": "open"}).status_code == 404)
        answer.read()
    assert text_of(answer) == expected_text("a", 300)
    platform.serve("open", "closed")
    until(lambda: front.post(ASK | {"model": "open"}).status_code == 200)


def test_a_frozen_and_flooded_service_leaves_the_other_alone(platform):
    front, large = platform.front, {"model": "open", "prompt": "x" * (20 << 20)}
    platform.router("open").pause()
    with contextlib.ExitStack() as stack:
        for _ in range(14):  # more than all the memory for bodies
            stack.enter_context(front.send_and_stay(large))
        until(lambda: front.metric("tandem_endpoint_refusals_total", reason="queue_full"))
        answer = front.post(ASK | {"model": "closed", "user": "x" * (10 << 20)}, headers=key_of("search"))
        platform.await_key_known()
        assert (answer.status_code, platform.listed("key-of-search")) == (200, ["closed", "open"])

    platform.router("open").kill()
    assert front.post(ASK | {"model": "open"}).json()["error"]["code"] in ("no_router", "router_failed")
