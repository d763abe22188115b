"""Pools that are sized for latency targets, in virtual time."""
