"""vLLM: its command line, HTTP routes, metrics and NIXL hand-off."""
