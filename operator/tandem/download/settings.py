"""What the clouds' usual variables say, where obstore does not read or check them by itself."""

import re
from collections.abc import Mapping
from typing import Final

from tandem.download.failure import Cause, DownloadError

_URL: Final = re.compile(r"https?://[!-~]+")
_AWS_CREDENTIALS: Final = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
_ENDPOINTS: Final = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
_CREDENTIAL_PREFIXES: Final = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
_KEYS: Final = {
    "s3": ("AWS_ACCESS_KEY_ID",),
    "gs": ("GOOGLE_APPLICATION_CREDENTIALS",),
    "az": ("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_CLIENT_SECRET"),
}
# With one of these, an engine may reach another server than obstore would, or log in as another user.
_ENGINE_ONLY_VARIABLES: Final = {
    "s3": ("AWS_PROFILE", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "RUNAI_STREAMER_S3_ENDPOINT"),
    "gs": ("RUNAI_STREAMER_GCS_CREDENTIAL_FILE", "STORAGE_EMULATOR_HOST"),
    "az": ("AZURE_STORAGE_CONNECTION_STRING",),
}
_ENGINE_ONLY_SWITCHES: Final = ("RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING", "RUNAI_STREAMER_S3_UNSIGNED")


def check(uri: str, env: Mapping[str, str]) -> None:
    """Refuses, before any request, what cannot work."""
    scheme = uri.partition("://")[0]
    for name in _ENDPOINTS[scheme]:
        if name in env and not _URL.fullmatch(env[name]):
            reason = "must begin with https:// or http://, and hold no space or line break"
            raise DownloadError(Cause.SETTINGS, f"{name} {reason}")
    for name, value in env.items():
        # obstore panics on such a header.
        is_a_document = value.lstrip().startswith(("{", "-----"))  # JSON or PEM
        if name.startswith(_CREDENTIAL_PREFIXES[scheme]) and not (value.isprintable() or is_a_document):
            reason = "holds a line break or a control character; `echo` without -n leaves one"
            raise DownloadError(Cause.DENIED, f"{name} {reason}")
    if scheme == "az" and not env.get("AZURE_STORAGE_ACCOUNT_NAME"):
        raise DownloadError(Cause.SETTINGS, f"{uri}: AZURE_STORAGE_ACCOUNT_NAME is not set")
    is_anonymous, has_credentials = _is_true(env, "AWS_SKIP_SIGNATURE"), any(map(env.get, _AWS_CREDENTIALS))
    if (
        scheme == "s3"
        and _is_true(env, "AWS_EC2_METADATA_DISABLED")
        and not (is_anonymous or has_credentials)
    ):
        raise DownloadError(Cause.DENIED, f"{uri}: the pod has neither AWS_ACCESS_KEY_ID nor an identity")


def allows_http(uri: str, env: Mapping[str, str]) -> bool:
    """Stating an http:// endpoint is taken as consent to plain HTTP."""
    return any(env.get(name, "").startswith("http://") for name in _ENDPOINTS[uri.partition("://")[0]])


def has_key(uri: str, env: Mapping[str, str]) -> bool:
    """Every library prefers a key to the pod's identity."""
    return any(map(env.get, _KEYS[uri.partition("://")[0]]))


def engine_only_variable(uri: str, env: Mapping[str, str]) -> str | None:
    """The name of a variable that is set, and that engines read but obstore does not."""
    scheme = uri.partition("://")[0]
    switches = [name for name in _ENGINE_ONLY_SWITCHES if scheme == "s3" and _is_true(env, name)]
    return next(filter(env.get, (*_ENGINE_ONLY_VARIABLES[scheme], *switches)), None)


def _is_true(env: Mapping[str, str], name: str) -> bool:
    return env.get(name, "").lower() in ("true", "1")
