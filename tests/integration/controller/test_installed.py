"""Tandem as pip installs it, away from the checkout: templates and CRD must be inside."""

import shutil
import site
import sys
from pathlib import Path

import pytest
import yaml

from sandbox.process import CHECKOUT, run
from tests.support.controller import operator_process
from tests.support.rendering import manifest


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository that holds the work tree as it is now, committed or not."""
    copy = tmp_path_factory.mktemp("source")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, copy)
    for name in ("operator", "templates", "crds"):
        shutil.copytree(CHECKOUT / name, copy / name)
    run("git", "init", "-q", cwd=copy)
    run("git", "add", ".", cwd=copy)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    run("git", *identity, "commit", "-q", "-m", "Snapshot", cwd=copy)
    return copy


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_tandem_renders_and_runs_the_operator(api_server, source, tmp_path, monkeypatch, way):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    pip = (sys.executable, "-m", "pip", "--python", python, "install", "--no-deps")
    if way == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source)  # by way of the sdist
        run(*pip, *(tmp_path / "dist").glob("*.whl"))
    else:
        run(*pip, f"git+{source.as_uri()}")
    # Dependencies are borrowed. A path given so is not searched for the editable install's link.
    (packages,) = (tmp_path / "venv/lib").glob("*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    program = tmp_path / "venv/bin/tandem"
    (tmp_path / "qwen.yaml").write_text(yaml.safe_dump(manifest(prefill={})))

    where = "from tandem import bundle; print(*bundle.folder('crds').glob('*.yaml'))"
    crd = Path(run(python, "-c", where, cwd=tmp_path).strip())
    objects = list(yaml.safe_load_all(run(program, "render", "-f", "qwen.yaml", cwd=tmp_path)))

    assert crd.is_relative_to(packages.resolve())
    assert [each["kind"] for each in objects].count("Deployment") == 3
    with operator_process(api_server, tmp_path, program=(program,)) as operator:
        operator.create("qwen", prefill={})
        assert len(operator.children("qwen", "deployments")) == 3
