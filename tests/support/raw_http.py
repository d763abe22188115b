"""Both ends of a proxy in raw bytes: a scripted engine, and a client whose reading is checked by h11."""

import contextlib
import json
import select
import socket
import socketserver
import threading
import weakref
from dataclasses import dataclass

import h11
import httpx

from tests.support.dataplane import TIMEOUT, http

EVENTS = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def whole(body, status=b"200 OK", headers=b""):
    return b"HTTP/1.1 %b\r\n%bcontent-length: %d\r\n\r\n%b" % (status, headers, len(body), body)


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def post(body, headers=b"", target=b"/v1/completions", version=b"1.1"):
    form = b"POST %b HTTP/%b\r\nhost: x\r\n%bcontent-length: %d\r\n\r\n%b"
    return form % (target, version, headers, len(body), body)


def cut(data, points):
    edges = [0, *sorted({point % (len(data) + 1) for point in points}), len(data)]
    return [data[start:end] for start, end in zip(edges, edges[1:], strict=False) if end > start]  # noqa: RUF007


def send_apart(connection, pieces):
    """The pause makes it likely that each piece is one read. No outcome depends on it."""
    for piece in pieces:
        connection.sendall(piece)
        select.select([], [], [], 0.001)


@dataclass
class Message:
    start: object  # an h11 Request or Response
    body: bytes
    informational: list

    @property
    def status(self):
        return self.start.status_code

    @property
    def headers(self):
        return dict(self.start.headers)

    @property
    def code(self):
        return json.loads(self.body)["error"]["code"]


def read_message(connection, parser):
    start, body, informational = None, [], []
    while True:
        event = parser.next_event()
        if event is h11.NEED_DATA:
            parser.receive_data(connection.recv(1 << 20))
        elif isinstance(event, h11.InformationalResponse):
            informational.append(event.status_code)
        elif isinstance(event, h11.Request | h11.Response):
            start = event
        elif isinstance(event, h11.Data):
            body.append(event.data)
        elif isinstance(event, h11.EndOfMessage):
            return Message(start, b"".join(body), informational)
        else:
            return None


class Client:
    def __init__(self, host, port):
        self.socket = socket.create_connection((host, port), TIMEOUT)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, *pieces):
        send_apart(self.socket, pieces)
        return self

    def read(self, method="POST"):
        parser = h11.Connection(h11.CLIENT)
        parser.send(h11.Request(method=method, target="/", headers=[("host", "x")]))
        if self._unread:
            parser.receive_data(self._unread)
        message = read_message(self.socket, parser)
        self._unread = parser.trailing_data[0]
        return message

    @property
    def ended(self):
        return not self._unread and self.socket.recv(1) == b""


class ScriptedEngine(socketserver.ThreadingTCPServer):
    """Answers the sidecar's own checks, and every other request by `script(request, socket)`.

    The script returns true to hang up. By default it echoes the body.
    """

    daemon_threads = True
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.used = weakref.WeakSet()  # connections that have had an answer
        self.reset()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def reset(self):
        self.requests = []
        self.script = lambda request, connection: connection.sendall(whole(request.body))

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, connection, _):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError, h11.RemoteProtocolError):
            while request := read_message(connection, h11.Connection(h11.SERVER, 1 << 20)):
                if b"x-request-id" not in request.headers:
                    connection.sendall(whole(b"{}"))
                else:
                    self.requests.append(request)
                    if self.script(request, connection):
                        return
                self.used.add(connection)


def _in_front_of(rig, pod):
    front = rig.enter_context(ScriptedEngine())
    pod.argv[pod.argv.index("--upstream") + 1] = front.address
    return front


def _pass_on(request, pod, connection):
    """Has the pod's engine answer. With no connection to answer on, hangs up."""
    url, headers = pod.engine.url + request.start.target.decode(), {"content-type": "application/json"}
    try:
        answer = http.post(url, content=request.body, headers=headers)
    except httpx.TransportError:  # the engine is not up yet
        return True
    answered = whole(answer.content, b"%d " % answer.status_code, b"content-type: application/json\r\n")
    return connection is None or connection.sendall(answered)


def failing_on(rig, pod, word):
    """Comes between a sidecar and its engine. A request with the word gets a 500 that quotes it."""
    front = _in_front_of(rig, pod)

    def script(request, connection):
        if word in request.body:
            return connection.sendall(whole(b"cannot do " + request.body, b"500 Oops"))
        return _pass_on(request, pod, connection)

    front.script = script
    return front


def hanging_up_once(rig, pod, word):
    """Comes between a sidecar and its engine. The first request with the word on a reused connection
    reaches the engine, but that connection is closed in place of the answer."""
    front = _in_front_of(rig, pod)
    front.has_hung_up = False

    def script(request, connection):
        hangs_up = word in request.body and connection in front.used and not front.has_hung_up
        front.has_hung_up |= hangs_up
        return _pass_on(request, pod, None if hangs_up else connection)

    front.script = script
    return front
