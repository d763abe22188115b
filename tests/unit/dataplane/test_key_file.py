"""The key file, as people write it."""

import pytest

from tandem.proxy.auth import Keys
from tandem.state import KeyCount

LONG = "sk-0123456789abcdef"


def admits(keys, key):
    return bool(keys.tenant_of({b"authorization": b"Bearer " + key.encode()}))


@pytest.mark.parametrize(
    "text",
    [
        f"#search\n{LONG}",
        f"\ufeff# search\r\n\r\n  {LONG}  \r\n",
        f"  #search\nsearch: {LONG}\n",
        f"search:\t{LONG}\n#search\n",
    ],
)
def test_comments_and_names_are_no_keys(text):
    keys = Keys(text.encode())
    assert (admits(keys, LONG), keys.count) == (True, KeyCount(1, 0, 0, tenants=1))
    assert not any(
        admits(keys, word) for word in ("#search", "#", "search", "search:", f"search: {LONG}", "")
    )


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("", KeyCount(0, 0, 0)),
        ("#search", KeyCount(0, 0, 0)),
        ("chat: #none\ntwo words", KeyCount(0, 0, 2, (1, 2))),
        (
            "search:",
            KeyCount(1, 1, 0, tenants=1),
        ),  # released versions take it for a key, so it gets the warning
        (f"abc\nuser:password\n{LONG}", KeyCount(3, 2, 0, tenants=1)),
    ],
)
async def test_a_router_reports_how_many_keys_are_usable_short_and_ignored(net, tmp_path, text, count):
    (file := tmp_path / "keys").write_text(text)
    router = await net.router(api_keys=file)
    assert router.state().keys == count
    assert (await net.post(router, headers={"x-api-key": "#search"})).status_code == 401


def test_a_name_has_several_keys_and_a_key_one_name():
    keys = Keys(b"search: old\r\nsearch: new\r\n\r\nplain\r\nchat: new\r\nchat key\r\n")
    tenants = [keys.tenant_of({b"x-api-key": key}) for key in (b"old", b"new", b"plain", b"key")]
    assert (tenants, keys.count.ignored_lines) == (["search", "search", "default", ""], (5, 6))
