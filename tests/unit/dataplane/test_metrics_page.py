"""The metrics page is what Prometheus's own library would write."""

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from tandem.proxy.metrics import Metrics

AWKWARD = 'a "model" \\ of two\nlines, ü'


def test_the_library_reads_it_and_writes_it_alike():
    metrics = Metrics("router")
    metrics.requests[AWKWARD, 200] += 3
    metrics.duration.observe(0.3)
    metrics.gauge("ready", "Whether.", lambda: True)
    metrics.total("lines", "Lines.", lambda: 7)
    families = list(text_string_to_metric_families(metrics.render().decode()))

    class Parsed:
        def collect(self):
            return families

    (registry := CollectorRegistry()).register(Parsed())
    assert generate_latest(registry) == metrics.render()
    assert (families[0].samples[0].labels, families[0].samples[0].value) == (
        {"route": AWKWARD, "status": "200"},
        3,
    )
