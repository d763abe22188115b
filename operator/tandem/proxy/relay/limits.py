"""What a server allows its clients."""

from dataclasses import dataclass


@dataclass
class Limits:
    head_bytes: int = 64 << 10
    body_bytes: int = 32 << 20
    buffered_bytes: int = 256 << 20  # all request bodies together; never less than two of the largest
    body_copies: int = 1  # how many of a body the handler may hold at once
    connections: int = 16384
    idle_seconds: float = 75.0  # longer than our own pools keep a connection
    head_seconds: float = 10.0
    body_seconds: float = 30.0  # the furthest ahead that a body's deadline can be
    body_rate: float = 4096.0  # that deadline moves by a second for each this many bytes
    contended_body_rate: float = 262144.0  # the same, while other bodies wait for memory
    memory_seconds: float = 60.0  # how long a body waits for memory
    unread_seconds: float = 60.0
    request_seconds: float = 3600.0
