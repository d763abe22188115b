import uuid

import pytest

from tests.support.controller import operator_process


@pytest.fixture(scope="module")
def running_operator(api_server, tmp_path_factory):
    with operator_process(api_server, tmp_path_factory.mktemp("operator")) as operator:
        yield operator


@pytest.fixture
def op(running_operator):
    start = len(running_operator.log())
    yield running_operator
    running_operator.tap.mend()
    log = running_operator.log()[start:]
    print(log)
    running_operator.kubectl("delete", "tdm", "--all", "--wait=false")
    assert "Traceback" not in log


@pytest.fixture
def name():
    return f"s{uuid.uuid4().hex[:6]}"
