"""Receiving requests' bodies. A slow one costs only memory, and gives way when others need that."""

import asyncio

from starlette.types import Receive

SECONDS_TO_UPLOAD = 60
_MOST_AT_ONCE = 512  # well below the server's limit on connections


class Uploads:
    def __init__(self, most_bytes: int, most_bytes_in_all: int) -> None:
        self._most_bytes = most_bytes
        self._most_in_all = most_bytes_in_all
        self._sizes: dict[asyncio.Timeout, int] = {}  # the one that has been silent longest comes first

    async def receive(self, receive: Receive) -> bytearray | None:
        """None if the client has left. It ends just past the limit, since a body need not say its length, nor end."""
        body = bytearray()
        has_more = True
        async with asyncio.timeout(SECONDS_TO_UPLOAD) as deadline:
            try:
                while has_more and len(body) <= self._most_bytes:
                    self._make_room(deadline, len(body))
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        return None
                    body += message.get("body", b"")
                    has_more = message.get("more_body", False)
            finally:
                self._sizes.pop(deadline, None)
        return body

    def _make_room(self, deadline: asyncio.Timeout, size: int) -> None:
        self._sizes.pop(deadline, None)
        while self._sizes and (
            len(self._sizes) >= _MOST_AT_ONCE or sum(self._sizes.values()) + size > self._most_in_all
        ):
            stalled = next(iter(self._sizes))
            del self._sizes[stalled]
            if not stalled.expired():
                stalled.reschedule(0)
        self._sizes[deadline] = size
