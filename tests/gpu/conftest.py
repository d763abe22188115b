"""`make test-gpu`: one service on the user's own cluster, for all tests. See docs/internals/sandbox.md."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import httpx
import pytest

from sandbox.process import SandboxError
from tandem.api import names
from tests.gpu import manifest
from tests.gpu.cluster import own_namespace
from tests.gpu.service import Served


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--manifest", help="the InferenceService to test on your own cluster")
    parser.addoption("--context", default="", help="the kubeconfig's context; default: the current one")


@pytest.fixture(scope="package")
def deployed(pytestconfig: pytest.Config) -> Iterator[Served]:
    if not (path := pytestconfig.getoption("--manifest", None)):
        pytest.skip("only `make test-gpu` uses your own cluster")
    with contextlib.ExitStack() as stack:
        try:
            service, objects = manifest.read(Path(path))
            namespace = stack.enter_context(own_namespace(pytestconfig.getoption("--context")))
            served = Served(namespace, service)
            namespace.apply(*objects)
            served.wait_for_the_operator()
            with _explained(served):
                served.wait_ready()
        except SandboxError as error:
            pytest.exit(f"no test could run: {error}", returncode=2)
        yield served


@contextlib.contextmanager
def _explained(served: Served) -> Iterator[None]:
    try:
        yield
    except SandboxError:
        print(served.namespace.diagnostics())
        raise


@pytest.fixture
def served(deployed: Served, request: pytest.FixtureRequest) -> Iterator[Served]:
    """The service, healthy again after whatever the last test did to it."""
    failed = request.session.testsfailed
    try:
        with _explained(deployed):
            deployed.wait_ready()
    except SandboxError as error:
        pytest.exit(f"no further test can run: {error}", returncode=1)
    yield deployed
    if request.session.testsfailed > failed:  # the logs go with the namespace
        print(deployed.namespace.diagnostics())


@pytest.fixture
def router(served: Served) -> Iterator[httpx.Client]:
    with served.client(names.ROUTER) as client:
        yield client


@pytest.fixture(params=names.ROLES)
def role(deployed: Served, request: pytest.FixtureRequest) -> str:
    if request.param not in deployed.service.roles:
        pytest.skip("the manifest has no prefill pool")
    return request.param
