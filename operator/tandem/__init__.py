"""A Kubernetes operator for LLM serving with separate prefill and decode pools."""

__version__ = "0.1.0"
