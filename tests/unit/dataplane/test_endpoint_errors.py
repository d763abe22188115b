"""What an endpoint answers by itself."""

import pytest

from tests.support.in_process import code_of


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        (b'{"model":"nope"}', 404, "model_not_found"),
        (b'{"model":5}', 400, "model_required"),
        (b"", 400, "model_required"),
        (b"{", 400, "invalid_json"),
    ],
)
async def test_a_request_that_leads_nowhere_gets_an_error_in_openais_shape(net, body, status, code):
    answer = await net.send(await net.endpoint(), "POST", "/v1/chat/completions", content=body)
    assert code_of(answer) == (status, code)


async def test_its_own_key_is_a_first_gate(net, tmp_path):
    (keys := tmp_path / "keys").write_text("gate")
    endpoint = await net.endpoint(api_keys=keys)
    answers = [
        await net.post(endpoint, {"model": "a"}, headers={"x-api-key": key}) for key in ("other", "gate")
    ]
    assert [each.status_code for each in answers] == [401, 404]
