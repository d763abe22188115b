"""How llama.cpp spends a pool's memory."""

from typing import Final

from tandem.api.names import Role
from tandem.api.service import Service
from tandem.engines.llamacpp.launch import context, slots
from tandem.engines.sizing import Sizing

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


def sizing(service: Service, role: Role) -> Sizing:
    return Sizing(
        gguf=True,
        pipeline=1 if service.vendor(role) == "none" else service.gpu_count(role),  # it splits by layer
        length=context(service, role) // slots(service, role),
        reserved_requests=slots(service, role),
        kv_bytes=_KV_BYTES.get(service.spec.kv.dtype or "f16"),
        any_length=True,
        certain=False,  # layers that do not fit stay in host memory, mapped from the file
    )
