"""Looks at a folder that an engine is about to stream.

The engine's own errors for a missing model do not name it, and with a quantized model vLLM does not notice a
missing shard. Its loader knows more ways to log in than obstore does, so only a certain failure stops a pod.
"""

import os

from tandem.download import settings
from tandem.download.bucket import Folder
from tandem.download.failure import Cause, DownloadError
from tandem.download.run import list_model


async def check(uri: str) -> None:
    if variable := settings.engine_only_variable(uri, os.environ):
        print(f"{uri} is left to the engine, which alone reads {variable}", flush=True)
        return
    try:
        entries = await list_model(Folder(uri, retries=1))
    except DownloadError as error:
        is_wrong_key = error.cause == Cause.DENIED and settings.has_key(uri, os.environ)
        if is_wrong_key or error.cause == Cause.NOT_FOUND:
            raise
        print(f"{uri} is left to the engine: {error}", flush=True)
        return
    if not any(each.name.endswith(".safetensors") and "/" not in each.name for each in entries):
        fix = "for weights of another format, set model.cache, which has them downloaded"
        raise DownloadError(Cause.NOT_FOUND, f"{uri}/ holds no .safetensors file to stream ({fix})")
    print(f"{uri} holds {len(entries)} files", flush=True)
