"""Servers that outlive the process that started them, tracked by file locks and never by process id.

A state directory holds `alive`, locked for as long as the servers run; `wanted`, whose removal stops
them; `ready`; and `owner`, an optional link to a file whose lock must stay held, so that even a
test run that is killed outright leaves no server behind. While `down-NAME` exists, that server is down,
and `killed-NAME` says that it has ended.
"""

import contextlib
import fcntl
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from sandbox.process import CHECKOUT, SandboxError, locked, say, wait_until

_given_ports: set[int] = set()


class StartError(SandboxError):
    """A server exited before all were ready."""


def state_root() -> Path:
    path = Path(tempfile.gettempdir()).resolve() / f"tandem-{os.getuid()}"
    path.mkdir(mode=0o700, exist_ok=True)
    if path.lstat().st_uid != os.getuid():
        raise SandboxError(f"{path} belongs to another user; set TMPDIR to a directory of your own")
    return path


def free_port(besides: int = 0) -> int:
    """Never the same one twice: until its server has bound a port, the kernel may offer it again."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port: int = listener.getsockname()[1]
        if port != besides and port not in _given_ports:
            _given_ports.add(port)
            return port


def _is_held(path: Path) -> bool:
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def is_ready(state: Path) -> bool:
    return (state / "ready").exists() and _is_held(state / "alive")


def launch(state: Path, argv: Sequence[str | Path], owner: Path | None, pass_fds: Sequence[int] = ()) -> None:
    """Start a program that runs `Daemons` in `state`, and return once it is ready."""
    (state / "log").mkdir(parents=True, exist_ok=True)
    (state / "wanted").touch()
    if owner:
        (state / "owner").symlink_to(owner)
    log = state / "log/supervisor.log"
    with (state / "alive").open("w") as alive, log.open("w") as output:
        fcntl.flock(alive, fcntl.LOCK_EX)
        process = subprocess.Popen(
            argv,
            cwd=CHECKOUT,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=(alive.fileno(), *pass_fds),
            start_new_session=True,
        )
    while not (state / "ready").exists():
        if process.poll() is not None:
            raise StartError(f"the servers did not start:\n{log.read_text()[-3000:]}")
        time.sleep(0.1)


def start_afresh(start: Callable[[], None], remove: Callable[[], None]) -> None:
    """Start servers from nothing, and leave nothing if that fails.

    Kubernetes' programs exit on passing faults, such as a port that was just taken, and expect to be
    started again. So there is a second attempt.
    """

    def attempt() -> None:
        remove()
        try:
            start()
        except BaseException:
            remove()
            raise

    try:
        attempt()
    except StartError as error:
        say(f"Starting again, since {error}")
        attempt()


def stop(state: Path) -> None:
    (state / "wanted").unlink(missing_ok=True)
    if (state / "alive").exists():
        with locked(state / "alive", shared=True):
            pass


@contextlib.contextmanager
def killed(state: Path, name: str) -> Iterator[None]:
    """That server is dead inside the block, and has been started again after it."""
    marker, done = state / f"down-{name}", state / f"killed-{name}"
    marker.touch()
    try:
        wait_until(done.exists, f"{name} to end", interval=0.1)
        yield
    finally:
        marker.unlink()
        wait_until(lambda: not done.exists(), f"{name} to start", interval=0.1)


class Daemons:
    """The supervisor's side: child processes that log to the state directory and end together."""

    def __init__(self, state: Path) -> None:
        self.state = state
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._starts: dict[str, Callable[[], None]] = {}

    def __enter__(self) -> "Daemons":
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children.values():
            child.kill()
            child.wait()

    def start(self, program: Path, *arguments: str | Path, name: str = "", cwd: Path | None = None) -> None:
        name = name or program.name
        self._starts[name] = lambda: self.start(program, *arguments, name=name, cwd=cwd)
        with (self.state / "log" / f"{name}.log").open("a") as log:
            self._children[name] = subprocess.Popen(
                [program, *arguments], cwd=cwd or self.state, stdout=log, stderr=log
            )

    def wait_for(self, check: Callable[[], object], what: str) -> None:
        def poll() -> object:
            self._exit_unless_wanted()
            return check()

        wait_until(poll, what, timeout=300, interval=0.2)

    def serve(self) -> None:
        (self.state / "ready").touch()
        while True:
            self._exit_unless_wanted()
            self._follow_outages()
            # As PID 1 of the node, this process inherits every orphan.
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            time.sleep(0.25)

    def _follow_outages(self) -> None:
        for name, start in list(self._starts.items()):
            if not (self.state / f"down-{name}").exists():
                if name not in self._children:
                    start()
                    (self.state / f"killed-{name}").unlink()
            elif child := self._children.pop(name, None):
                child.kill()
                child.wait()
                (self.state / f"killed-{name}").touch()

    def _exit_unless_wanted(self) -> None:
        owner = self.state / "owner"
        if not (self.state / "wanted").exists() or (owner.is_symlink() and not _is_held(owner)):
            raise SystemExit(0)
        for name, child in self._children.items():
            if child.poll() is not None:
                raise SystemExit(
                    f"{name} exited:\n{(self.state / 'log' / f'{name}.log').read_text()[-2000:]}"
                )
