"""Carries TCP connections into a cluster's network, so that they meet Services as a pod's would.

A caller sends one line, `IP PORT`, and then speaks to that address. The standard library alone is
used, since on kind this runs in a pod.
"""

import contextlib
import ipaddress
import socket
import sys
import threading
from collections.abc import Callable

CLUSTER_NETWORKS = (ipaddress.ip_network("10.244.0.0/16"), ipaddress.ip_network("10.96.0.0/16"))


def serve(listener: socket.socket, connect: Callable[[socket.socket], socket.socket]) -> None:
    """In the background, join each client to what `connect` returns, until `listener` is closed."""

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=join, args=(listener.accept()[0],), daemon=True).start()

    def join(client: socket.socket) -> None:
        with client, contextlib.suppress(OSError, ValueError), connect(client) as server:
            for end in (client, server):
                if end.family == socket.AF_INET:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            upload = threading.Thread(target=_copy, args=(client, server), daemon=True)
            upload.start()
            _copy(server, client)
            upload.join()

    threading.Thread(target=accept, daemon=True).start()


def connect_as_asked(client: socket.socket) -> socket.socket:
    line = b""
    while len(line) < 32 and (byte := client.recv(1)) not in (b"\n", b""):
        line += byte
    host, port = line.decode().split()
    if not any(ipaddress.ip_address(host) in network for network in CLUSTER_NETWORKS):
        raise ValueError(f"{host} is neither a pod nor a Service")
    return socket.create_connection((host, int(port)))


def _copy(source: socket.socket, sink: socket.socket) -> None:
    how = socket.SHUT_WR
    try:
        while data := source.recv(1 << 16):
            sink.sendall(data)
    except OSError:
        how = socket.SHUT_RDWR  # also ends the copy in the other direction
    with contextlib.suppress(OSError):
        sink.shutdown(how)


if __name__ == "__main__":
    serve(socket.create_server(("", int(sys.argv[1])), backlog=1024), connect_as_asked)
    threading.Event().wait()
