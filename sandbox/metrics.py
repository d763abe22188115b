"""Reading one figure from a Prometheus page."""

from prometheus_client.parser import text_string_to_metric_families


def total(page: str, name: str, **labels: str) -> float:
    """The sum of the samples that have this name and these labels."""
    samples = (sample for family in text_string_to_metric_families(page) for sample in family.samples)
    return float(sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items()))
