"""Pods that share model.cache, played by Hugging Face's own client with the rendered variables."""

import contextlib
import hashlib
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from sandbox.process import wait_until
from tandem.engines.interface import CACHE_MOUNT, HOME_MOUNT
from tests.support.rendering import engine, value_of, variables

WEIGHTS = bytes(range(256)) * 4096
COMMIT = "a" * 40
TOKEN = "hf_not_a_real_token"
DOWNLOAD = """
import sys
from huggingface_hub import hf_hub_download
print(hf_hub_download(sys.argv[1], "model.safetensors", revision=sys.argv[2]))
"""


class Mirror(BaseHTTPRequestHandler):
    """The first download stops half way."""

    def do_HEAD(self):
        known = self.path == f"/org/model/resolve/{COMMIT}/model.safetensors"
        if known:
            self.server.seen.append((self.command, self.headers["Authorization"]))
        self.send_response(200 if known else 404)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha256(WEIGHTS).hexdigest()}"')
        self.send_header("Content-Length", str(len(WEIGHTS) if known else 0))
        self.end_headers()
        return known

    def do_GET(self):
        if not self.do_HEAD():
            return
        if self.server.halted.is_set():
            self.wfile.write(WEIGHTS)
            return
        self.wfile.write(WEIGHTS[: len(WEIGHTS) // 2])
        self.server.halted.set()
        self.rfile.read(1)  # until the client is gone

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.seen, server.halted = [], threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_pods_download_once_and_one_that_is_killed_half_way_spoils_nothing(mirror, tmp_path):
    model = {"uri": "hf://org/model", "revision": COMMIT, "cache": {"claimName": "models"}}
    rendered = engine(model=model | {"mirror": f"http://127.0.0.1:{mirror.server_port}"})

    def start(pod):
        env = {
            name: value.replace(CACHE_MOUNT, str(tmp_path / "claim")).replace(HOME_MOUNT, str(tmp_path / pod))
            for name, value in variables(rendered).items()
            if isinstance(value, str)
        }
        argv = [sys.executable, "-c", DOWNLOAD, rendered["args"][0], value_of(rendered, "--revision")]
        process = subprocess.Popen(argv, env=env | {"HF_TOKEN": TOKEN}, stdout=subprocess.PIPE, text=True)
        running.enter_context(process)
        running.callback(process.kill)
        return process

    def asked(method):
        return mirror.seen.count((method, f"Bearer {TOKEN}"))

    with contextlib.ExitStack() as running:
        first = start("first")
        wait_until(mirror.halted.is_set, "the first download")
        others = [start("second"), start("third")]
        wait_until(lambda: asked("HEAD") == 3, "the other pods to ask for the file")
        first.kill()
        paths = [Path(process.communicate()[0].strip()) for process in others]

    assert [path.read_bytes() == WEIGHTS for path in paths] == [True, True]
    assert all(path.is_relative_to(tmp_path / "claim") for path in paths)
    assert asked("GET") == 2
