"""`validate --fit` against hubs on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tandem.cli import main
from tandem.fit import sources
from tests.support.models import SMOLLM2
from tests.support.rendering import manifest

CONFIG, TREE = "/org/model/resolve/main/config.json", "/api/models/org/model/tree/main"
TOKEN = "hf_not_a_real_token"


def entry(path, size):
    return {"type": "file", "path": path, "size": size}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen[self.path] = self.headers["Authorization"]
        answer = self.server.routes.get(self.path, (404, {}, ""))
        if answer is None:
            self.server.closing.wait()
            return
        status, headers, body = answer
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def serve():
    servers = []

    def serve():
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.url, server.seen, server.closing = (
            f"http://127.0.0.1:{server.server_port}",
            {},
            threading.Event(),
        )
        server.routes = {
            CONFIG: (200, {}, SMOLLM2[0]),
            TREE: (200, {}, [entry("model.safetensors", SMOLLM2[1])]),
        }
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        servers.append(server)
        return server

    yield serve
    for server in servers:
        server.closing.set()
        server.shutdown()
        server.server_close()


@pytest.fixture
def hub(serve, monkeypatch):
    server = serve()
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("no_proxy", "*")
    return server


@pytest.fixture
def validate(tmp_path, capsys):
    def validate(*flags, **model):
        (tmp_path / "in.json").write_text(json.dumps(manifest(model={"uri": "hf://org/model"} | model)))
        code = main(["validate", "-o", "json", "-f", str(tmp_path / "in.json"), *flags])
        output = capsys.readouterr().out
        assert TOKEN not in output
        result = json.loads(output)
        errors = [
            f"{each['reason']}; {each['fix']}" for each in result["findings"] if each["severity"] == "error"
        ]
        assert code == bool(errors)
        return result["services"][0].get("fit", {}).get("decode"), "".join(errors)

    return validate


def test_only_the_config_and_the_listing_are_read_and_only_when_asked(hub, validate):
    assert (validate(), hub.seen) == ((None, ""), {})
    fit, _ = validate("--fit")
    assert (fit["weightBytesPerGpu"], fit["kvBytesPerTokenPerGpu"]) == (SMOLLM2[1], 23040)
    assert hub.seen == dict.fromkeys((CONFIG, TREE), f"Bearer {TOKEN}")


def test_the_stated_revision_is_read(hub, validate):
    hub.routes = {path.replace("main", "refs%2Fpr%2F1"): answer for path, answer in hub.routes.items()}
    assert validate("--fit", revision="refs/pr/1")[0]


def test_the_token_does_not_follow_a_redirect_or_a_next_page_to_another_host(hub, serve, validate):
    other = serve()
    hub.routes[CONFIG] = (302, {"Location": other.url + CONFIG}, "")
    hub.routes[TREE] = (200, {"Link": f'<{other.url}{TREE}>; rel="next"'}, [entry("README.md", 1)])
    assert validate("--fit")[0]["weightBytesPerGpu"] == SMOLLM2[1]
    assert other.seen == {CONFIG: None, TREE: None}


def test_a_manifests_mirror_is_read_without_the_token(hub, validate, monkeypatch):
    monkeypatch.delenv("HF_ENDPOINT")
    assert validate("--fit", mirror=hub.url)[0]
    assert hub.seen == {CONFIG: None, TREE: None}


@pytest.mark.parametrize(
    ("path", "answer", "message"),
    [
        (CONFIG, (401, {}, ""), "set HF_TOKEN"),
        (CONFIG, (404, {}, ""), "found no config.json in org/model at revision main"),
        (CONFIG, (503, {}, ""), "answered 503"),
        (CONFIG, (200, {}, "<html>Sign in</html>"), "is not a JSON object"),
        (CONFIG, (302, {"Location": CONFIG}, ""), "cannot reach the hub"),
        (CONFIG, None, "timed out"),
        (TREE, (200, {}, {"error": 1}), "sent no list of files"),
    ],
)
def test_a_hub_that_fails_gets_a_message(hub, validate, monkeypatch, path, answer, message):
    if answer is None:
        monkeypatch.setattr(sources, "TIMEOUT_SECONDS", 0.2)
    hub.routes[path] = answer
    assert message in validate("--fit")[1]


def test_a_hub_that_is_down_gets_a_message(hub, validate):
    hub.shutdown()
    hub.server_close()
    assert f"cannot reach the hub at {hub.url}" in validate("--fit")[1]


def test_a_token_that_no_header_can_hold_is_not_sent_or_shown(hub, validate, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", f"{TOKEN}\nsecond line")
    assert ("check HF_TOKEN" in validate("--fit")[1], hub.seen) == (True, {})
