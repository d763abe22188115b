"""Keys while revisions with different Secrets run side by side."""

import json

import pytest

from tandem.proxy.auth import Keyring, Keys
from tandem.state import Pair
from tests.support.in_process import answer

IN_ROLLOUT = {"r1": "old", "r2": "new"}


def bearer(key):
    return {b"authorization": b"Bearer " + key}


def headers_of(lines):
    return dict(line.split(b": ") for line in lines.splitlines())


@pytest.fixture
def files(tmp_path):
    """The pod's own Secret is the new one, and the folder holds the old."""
    (tmp_path / "own").write_text("new-key\n")
    (tmp_path / "others").mkdir()
    (tmp_path / "others/old").write_text("old-key\nold-key-2\n")
    return tmp_path / "own", tmp_path / "others"


def keyring(own, folder, key_files, *, is_router=False):
    made = Keyring(own, folder, is_entry_point=is_router)
    made.reload(key_files)
    return made


def test_another_revisions_keys_are_valid_only_while_the_settings_name_its_file(files):
    keys = keyring(*files, {})
    for key_files, valid in (({}, False), (IN_ROLLOUT, True), ({}, False)):
        keys.reload(key_files)
        assert [bool(keys.tenant_of(bearer(key))) for key in (b"old-key-2", b"new-key", b"x")] == [
            valid,
            True,
            False,
        ]


def test_a_key_removed_from_the_old_secret_is_revoked_at_once(files):
    keys = keyring(*files, IN_ROLLOUT)
    (files[1] / "old").write_text("old-key-2")
    keys.reload(IN_ROLLOUT)
    assert not keys.tenant_of(bearer(b"old-key"))


@pytest.mark.parametrize("sent", [bearer(b"new-key"), {b"x-api-key": b"new-key"}, bearer(b"old-key-2"), {}])
@pytest.mark.parametrize(("revision", "secret"), [("r1", b"old-key"), ("r2", b"new-key")])
def test_a_member_that_knows_only_its_own_secret_accepts_what_it_is_sent(files, sent, revision, secret):
    assert Keys(secret).tenant_of(headers_of(keyring(*files, IN_ROLLOUT).credentials_for(revision, sent)))


def test_the_clients_key_still_works_where_the_old_secret_is_gone(files):
    (files[1] / "old").unlink()
    lines = keyring(*files, IN_ROLLOUT).credentials_for("r1", {b"x-api-key": b"in-both"})
    assert Keys(b"in-both").tenant_of(headers_of(lines))


def test_outside_a_rollout_the_clients_credentials_pass_untouched(files):
    sent = {b"authorization": b"Basic x", b"x-api-key": b"new-key"}
    assert headers_of(keyring(*files, {}).credentials_for("r2", sent)) == sent


def test_after_the_secret_is_removed_old_members_are_still_sent_their_key(files):
    keys = keyring(None, files[1], {"r1": "old", "r2": ""}, is_router=True)
    assert keys.tenant_of({})
    assert Keys(b"old-key").tenant_of(headers_of(keys.credentials_for("r1", {})))
    assert keys.credentials_for("r2", {}) == b""


def test_while_a_secret_is_added_routers_ask_for_a_key_and_sidecars_do_not_yet(files):
    adding = {"r1": "", "r2": "new"}
    assert [bool(keyring(*files, adding, is_router=each).tenant_of({})) for each in (True, False)] == [
        False,
        True,
    ]


def test_the_settings_cannot_name_a_file_outside_the_folder(files, tmp_path):
    (tmp_path / "outside").write_text("outside-key")
    keys = keyring(*files, {"r1": "../outside", "r2": str(tmp_path / "outside"), "r3": ".."})
    assert not keys.tenant_of(bearer(b"outside-key"))


async def test_each_hop_sends_the_next_one_a_key_of_its_own_revision(net, files, tmp_path):
    settings = tmp_path / "settings.json"
    settings.write_text(json.dumps({"keyFiles": IN_ROLLOUT}))
    options = {"api_keys": files[0], "other_api_keys": files[1], "settings": settings}
    engine, prefill = await net.peer("engine"), await net.peer("prefill", role="prefill", revision="r1")
    decode = await net.peer("decode", revision="r1", pairs=(Pair(boot="prefill", verdict="proven"),))
    prefill.script = [answer({"kv_transfer_params": {"blocks": [1]}})]
    sent = {"authorization": "Bearer new-key", "x-prefiller-host-port": prefill.address}
    for proxy in (
        await net.router(prefill, decode, **options),
        await net.sidecar(engine, prefill, **options),
    ):
        assert (await net.post(proxy, headers=sent)).status_code == 200
    assert [bool(Keys(b"old-key").tenant_of(peer.requests[0].headers)) for peer in (decode, prefill)] == [
        True,
        True,
    ]
