"""What loading adapters into a running vLLM needs."""

from collections.abc import Iterator
from typing import Final

from tandem.api.faults import Fault, warning
from tandem.api.service import Service
from tandem.engines.vllm.flags import FLAGS
from tandem.engines.vllm.launch import RUNTIME_ADAPTERS, SERVER_COUNT


def live_adapters_have_one_api_server(service: Service) -> Iterator[Fault]:
    for role in service.roles if service.loads_adapters_live else ():
        if FLAGS.in_args(service, role, SERVER_COUNT) not in (None, "0", "1"):
            reason = f"vLLM loads no adapter while it runs if {SERVER_COUNT} is above 1"
            yield Fault(FLAGS.path(service, role, SERVER_COUNT), reason, "remove it, or model.adapterLoading")


def only_tandem_loads_adapters(service: Service) -> Iterator[Fault]:
    for path, entry in service.env_entries():
        if entry.name != RUNTIME_ADAPTERS:
            continue
        is_on = entry.value.strip().lower() in ("1", "true")
        if service.loads_adapters_live and not is_on:
            yield Fault(path, "would turn off model.adapterLoading: live", "remove it")
        elif is_on and not service.loads_adapters_live:
            reason = "adds routes for loading adapters, which clients cannot reach"
            yield warning(path, reason, "use model.adapterLoading: live")


RULES: Final = (live_adapters_have_one_api_server, only_tandem_loads_adapters)
