"""How llama.cpp spends a pool's memory."""

from typing import Final

from tandem.api.names import Role
from tandem.api.service import Service
from tandem.engines.llamacpp.cache_types import KEYS, VALUES, type_of
from tandem.engines.llamacpp.flags import FLAGS
from tandem.engines.llamacpp.launch import launch, slot_length, slots
from tandem.engines.sizing import Batch, Sizing

# A quantized type stores 32 values, and their scale, in one block.
_KV_BYTES: Final = {
    "f32": 4,
    "f16": 2,
    "bf16": 2,
    "f8_e4m3": 1,
    "q8_0": 34 / 32,
    "q5_1": 24 / 32,
    "q5_0": 22 / 32,
    "q4_1": 20 / 32,
    "q4_0": 18 / 32,
    "iq4_nl": 18 / 32,
}
_MICRO_BATCH: Final = 512
_STATE_BYTES: Final = 4  # whatever the cache's type is


def sizing(service: Service, role: Role) -> Sizing:
    words, on_cpu = launch(service, role).args, service.vendor(role) == "none"
    key, value = (_KV_BYTES.get(type_of(service, role, flag)) for flag in (KEYS, VALUES))
    # Weights are mapped from their file, unless they are copied or locked into memory.
    resident = "--no-mmap" in words or FLAGS.value(words, "--mlock") is not None
    return Sizing(
        gguf=True,
        pipeline=1 if on_cpu else service.gpu_count(role),  # it splits by layer
        batches=(Batch(tokens=_MICRO_BATCH),),
        length=slot_length(service),
        any_length=True,
        overflow="host" if not on_cpu else "nowhere" if resident else "disk",
        kv_bytes=key,
        value_bytes=value,
        conv_bytes=_STATE_BYTES,
        frees_windows=FLAGS.value(words, "--swa-full") is None,
        reserved_requests=slots(service, role),
    )
