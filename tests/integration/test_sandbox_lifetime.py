"""The sandbox leaves nothing half-made or running, however it is stopped."""

import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sandbox.cluster import lifetime, relay
from sandbox.cluster.control_plane import ApiServer
from sandbox.install import cache
from sandbox.process import SandboxError, locked, wait_until
from tests.support.run import Run, or_skip


@pytest.fixture
def empty_cache(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TANDEM_CACHE", str(tmp_path))


@pytest.mark.usefixtures("empty_cache")
def test_interrupted_install_starts_afresh() -> None:
    def interrupted(path: Path) -> None:
        (path / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.ensure("thing", ["1"], "a thing", interrupted)
    path = cache.ensure("thing", ["1"], "a thing", lambda path: (path / "whole").touch())
    assert (path / "whole").exists()
    assert not (path / "half").exists()


@pytest.mark.usefixtures("empty_cache")
def test_install_runs_once_for_each_recipe() -> None:
    built: list[Path] = []
    with ThreadPoolExecutor(8) as pool:
        paths = set(
            pool.map(lambda recipe: cache.ensure("thing", [recipe], "a thing", built.append), "12" * 8)
        )
    assert len(paths) == 2
    assert sorted(built) == sorted(paths)


def test_api_server_ends_with_its_owner(test_run: Run, tmp_path: Path) -> None:
    server = ApiServer(f"{test_run.name}-owned")

    def gone() -> bool:
        try:
            server.kubectl.get("namespace", "default")
        except SandboxError:
            return True
        return False

    try:
        with or_skip(), locked(tmp_path / "owner"):
            server.up(tmp_path / "owner")
            assert not gone()
        wait_until(gone, "the API server to end")
    finally:
        server.down()


def test_no_port_is_given_out_twice():
    ports = [lifetime.free_port() for _ in range(500)]

    assert len(set(ports)) == len(ports)


def start_with(state, *scripts):
    """Each attempt runs the next script as its supervisor."""
    left = iter(scripts)
    lifetime.start_afresh(
        start=lambda: lifetime.launch(state, ["sh", "-c", next(left), "-", state], owner=None),
        remove=lambda: shutil.rmtree(state, ignore_errors=True),
    )


def test_servers_that_fail_to_start_get_a_second_start_and_the_cause_is_shown(tmp_path, capsys):
    serve = 'touch "$1/ready"; while [ -e "$1/wanted" ]; do sleep 0.05; done'

    start_with(tmp_path / "state", 'touch "$1/half"; echo address in use', serve)

    assert lifetime.is_ready(tmp_path / "state")
    lifetime.stop(tmp_path / "state")
    assert not (tmp_path / "state/half").exists()
    assert "address in use" in capsys.readouterr().err


def test_a_second_failure_to_start_is_an_error_and_leaves_nothing(tmp_path):
    with pytest.raises(lifetime.StartError, match="second cause"):
        start_with(tmp_path / "state", "echo first cause", "echo second cause")

    assert not (tmp_path / "state").exists()


def test_relay_dials_nothing_outside_the_cluster() -> None:
    caller, callee = socket.socketpair()
    with caller, callee, socket.create_server(("127.0.0.1", 0)) as listener:
        caller.sendall(f"127.0.0.1 {listener.getsockname()[1]}\n".encode())
        with pytest.raises(ValueError, match="neither a pod nor a Service"):
            relay.connect_as_asked(callee)
