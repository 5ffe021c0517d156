"""What a request must pass before any route sees it."""

import asyncio
import hmac
import platform
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from diptych.serving.config import ServeOptions, is_loopback
from diptych.serving.errors import refusal
from diptych.serving.uploads import SECONDS_TO_UPLOAD, Uploads

_PUBLIC = ("/", "/health")  # and the page's files, which say nothing of the models
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
}


class Guard:
    def __init__(self, app: ASGIApp, options: ServeOptions) -> None:
        self._app = app
        self._options = options
        self._in_flight = 0
        self._most_bytes = int(options.max_upload * 1e6)
        self._uploads = Uploads(self._most_bytes, self._most_bytes * options.max_queue)
        machine_names = [] if is_loopback(options.host) else [options.host, platform.node()]
        self._names = {_name_in(host) or host.lower() for host in (*machine_names, *options.allow_host)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif (refused := self._refusal(scope)) is not None:
            await refused(scope, receive, send_with_headers)
        elif scope["method"] in ("GET", "HEAD"):
            await self._app(scope, receive, send_with_headers)
        else:
            await self._with_body(scope, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        token = self._options.token
        path = scope["path"]
        host = headers.get("host", "")
        # A foreign site can point its own name at this machine, but the browser then sends that name.
        if not self._is_ours(host, scope):
            return refusal(400, f"This server does not answer to '{host[:100]}'. See --allow-host.")
        if (origin := headers.get("origin")) is not None and not self._is_own_page(origin, host):
            return refusal(403, "Pages of other sites may not use this server.")
        if token is not None and path not in _PUBLIC and not path.startswith("/static/"):
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), token.encode()):
                return refusal(401, "Send the token as 'Authorization: Bearer TOKEN'.", {"WWW-Authenticate": "Bearer"})
        if (length := headers.get("content-length", "")).isdecimal() and float(length) > self._most_bytes:
            return self._too_large()
        if scope["method"] not in ("GET", "HEAD") and self._in_flight >= self._options.max_queue:
            return _queue_is_full()
        return None

    def _is_ours(self, host: str, scope: Scope) -> bool:
        name = _name_in(host)
        address, _ = scope.get("server") or (None, None)
        return name is not None and (is_loopback(name) or name in self._names or name == address)

    def _is_own_page(self, origin: str, host: str) -> bool:
        """A proxy may put its own Host in place of the page's."""
        place = origin.partition("://")[2]
        return place.lower() == host.lower() or _name_in(place) in map(_name_in, self._options.allow_host)

    async def _with_body(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A request takes a place in the queue only once it has arrived."""
        try:
            body = await self._uploads.receive(receive)
        except TimeoutError:
            late = f"The request did not arrive within {SECONDS_TO_UPLOAD} seconds, or stalled while others waited."
            return await refusal(408, late, {"Connection": "close"})(scope, receive, send)
        if body is None:
            return None
        if len(body) > self._most_bytes:
            return await self._too_large()(scope, receive, send)
        if self._in_flight >= self._options.max_queue:
            return await _queue_is_full()(scope, receive, send)
        self._in_flight += 1
        try:
            return await self._answer(scope, body, receive, send)
        finally:
            self._in_flight -= 1

    async def _answer(self, scope: Scope, body: bytearray, receive: Receive, send: Send) -> None:
        unread = [{"type": "http.request", "body": bytes(body)}]
        gone = asyncio.Event()
        body.clear()

        async def receive_again() -> Message:
            if not unread:
                await gone.wait()
            return unread.pop() if unread else {"type": "http.disconnect"}

        async def abandon() -> None:
            """Nobody should wait for work whose client has left."""
            await receive()
            gone.set()
            answering.cancel()

        answering = asyncio.ensure_future(self._app(scope, receive_again, send))
        watching = asyncio.ensure_future(abandon())
        try:
            await answering
        except asyncio.CancelledError:
            if not gone.is_set():
                raise
        finally:
            watching.cancel()

    def _too_large(self) -> Response:
        return refusal(413, f"A request has at most {self._options.max_upload:g} MB. See --max-upload.")


def _queue_is_full() -> Response:
    return refusal(429, "The server's queue is full. Try again shortly.", {"Retry-After": "1"})


def _name_in(host: str) -> str | None:
    """The host name without its port, or None if `host` is malformed."""
    try:
        parts = urlsplit(f"//{host}")
        return parts.hostname if parts.netloc == host and parts.username is None and parts.port != 0 else None
    except ValueError:
        return None
