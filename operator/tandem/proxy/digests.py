"""BLAKE2s without importing hashlib, which would load OpenSSL and add 2 MB to each process."""

from _blake2 import blake2s

__all__ = ["blake2s"]
