"""The PodMonitor that has Prometheus Operator scrape a service's pods."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tandem.api import names
from tandem.api.service import Service
from tandem.kube.objects import Object
from tandem.render import metadata
from tandem.render.template import fill


@dataclass(frozen=True)
class Monitoring:
    """The installation's choice."""

    enabled: bool = True
    labels: Mapping[str, str] = field(default_factory=dict)  # by which a Prometheus selects monitors


def pod_monitor(service: Service, monitoring: Monitoring) -> Object:
    labels = {**monitoring.labels, **metadata.labels(service)}
    own, label = metadata.child(service, service.name, labels), names.OWNER_LABELS[service.kind]
    return fill("pod-monitor", metadata=own, label=label, name=service.name)
