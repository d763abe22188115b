"""The keyed hash of the data plane. It is hashlib's own, which also sets up OpenSSL: 2 MB of each process."""

from _blake2 import blake2s

__all__ = ["blake2s"]
