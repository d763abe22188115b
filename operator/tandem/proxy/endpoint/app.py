"""An endpoint's process. pipeline.py has what a request meets."""

from collections.abc import Coroutine
from typing import Any

from tandem.proxy.base import EntryPoint
from tandem.proxy.endpoint.pipeline import EndpointPipeline
from tandem.proxy.endpoint.services import Services
from tandem.proxy.runtime import Options, Runtime
from tandem.state import RouterState


class Endpoint(EntryPoint):
    def __init__(self, options: Options) -> None:
        runtime = Runtime("endpoint", options)
        self._services = services = Services(runtime)
        self._pipeline = pipeline = EndpointPipeline(runtime, services, self.is_ready)
        super().__init__(runtime, pipeline)
        runtime.metrics.gauge("requests_inflight", "Requests being served.", lambda: pipeline.inflight)
        runtime.metrics.gauge("models", "Names that lead to a service.", lambda: len(services.by_model))

    def is_ready(self) -> bool:
        return not self.is_draining

    def state(self) -> RouterState:
        options = self.runtime.options
        return RouterState(
            service=options.service_uid,
            pod=options.pod,
            draining=self.is_draining,
            inflight=self._pipeline.inflight,
            keys=self.runtime.keys.count(()),
        )

    def background_loops(self) -> list[Coroutine[Any, Any, None]]:
        return []

    def tick(self) -> None:
        self._services.tick()
