"""Makes the checkout's virtual environment. Run as a script, by a Python with nothing installed."""

import fcntl
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent


def _borrow_pip(scratch: str) -> str:
    """Debian's Python has no pip until python3-venv is installed, and that takes root. Unpack its wheel."""
    for directory in ("lists", "archives"):
        Path(scratch, directory, "partial").mkdir(parents=True)
    apt = ["apt-get", "-qq", f"-oDir::State::Lists={scratch}/lists", f"-oDir::Cache={scratch}"]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "download", "python3-pip-whl"], cwd=scratch, check=True)
    subprocess.run(["dpkg-deb", "--extract", next(Path(scratch).glob("*.deb")), scratch], check=True)
    return str(next(Path(scratch).rglob("pip-*.whl")) / "pip")


def _install(path: Path) -> None:
    python = path / "bin/python"
    if not (path / "bin/pip").exists():
        venv.create(path, symlinks=True)
        if subprocess.run([python, "-m", "ensurepip", "--default-pip"], capture_output=True).returncode:
            with tempfile.TemporaryDirectory() as scratch:
                subprocess.run([python, _borrow_pip(scratch), "install", "--quiet", "pip"], check=True)
    pip = [str(python), "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps"]
    subprocess.run(
        [*pip, "--no-compile", "-r", "requirements-dev.txt", "--editable", "."], cwd=CHECKOUT, check=True
    )


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 (this is what tells an older Python)
        sys.exit("error: Tandem needs Python 3.11 or later. Name one: make PYTHON=/path/to/python3.11 ...")
    path = Path(sys.argv[1]).resolve()
    print(f"==> Installing Python packages into {path}", file=sys.stderr, flush=True)
    path.mkdir(exist_ok=True)
    with (path / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            _install(path)
        except subprocess.CalledProcessError as error:
            sys.exit(f"error: {error}")
        except KeyboardInterrupt:
            sys.exit(130)


if __name__ == "__main__":
    main()
