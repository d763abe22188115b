"""All that is known of each engine, one folder apiece. Empty, so that a sidecar can import `wire` alone."""
