"""A recorded stream, as a sidecar sends it to a router of any release. This format never changes.

    frame = whole events, for the client + 0x1F + note + 0x1E

A router passes on the events of whole frames only, and keeps their notes. So the client has had exactly what
the notes say, wherever the stream is cut. Neither byte can occur in JSON.

| A note that begins with | Means |
| --- | --- |
| `[` | Steps of the answer. The router keeps them unread: see sidecar/resume/notes.py |
| `-` and an obstacle | This stream cannot be resumed any more |
| `!` and a cause | It has broken. The events are the error, for the case that it is not resumed |
| `.` | The answer is whole |
| Nothing | Nothing |
"""

from typing import Final

NOTE: Final = b"\x1f"
END: Final = b"\x1e"
STEP: Final = b"["
UNRECORDED: Final = b"-"
BROKEN: Final = b"!"
FINISHED: Final = b"."


class Break:
    """Why a stream left its pod. These are labels of a metric."""

    ENGINE_FAILED: Final = "engine_failed"  # it died or stalled
    POD_LOST: Final = "pod_lost"
    HANDED_OVER: Final = "handed_over"  # its pod must stop


def frame(events: bytes, note: bytes = b"") -> bytes:
    if events.find(NOTE) >= 0 or events.find(END) >= 0:
        events = events.translate(None, NOTE + END)
    return b"".join([events, NOTE, note, END])
