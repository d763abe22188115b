"""Decisions: observations in, next step out. Nothing here does I/O."""
