"""What a request must pass before any route sees it."""

import asyncio
import hmac
import platform
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from diptych.web.config import ServeOptions, is_loopback
from diptych.web.refusals import refusal

_SECONDS_TO_UPLOAD = 60
_PUBLIC = ("/", "/health")  # and the page's files, which say nothing of the models
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
}


class Guard:
    def __init__(self, app: ASGIApp, options: ServeOptions) -> None:
        self._app, self._options, self._in_hand = app, options, 0
        self._most_bytes = int(options.max_upload * 1e6)
        own = [] if is_loopback(options.host) else [options.host, platform.node()]
        self._names = {_name_in(one) or one.lower() for one in (*own, *options.allow_host)}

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
            self._in_hand += 1
            try:
                await self._with_body(scope, receive, send_with_headers)
            finally:
                self._in_hand -= 1

    def _refusal(self, scope: Scope) -> Response | None:
        headers, token, path = Headers(scope=scope), self._options.token, scope["path"]
        # A foreign site can point its own name at this machine, but the browser then sends that name.
        if not self._is_ours(host := headers.get("host", ""), scope):
            return refusal(400, f"This server does not answer to '{host[:100]}'. See --allow-host.")
        if (origin := headers.get("origin")) is not None and not self._is_own_page(origin, host):
            return refusal(403, "Pages of other sites may not use this server.")
        if token is not None and path not in _PUBLIC and not path.startswith("/static/"):
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), token.encode()):
                return refusal(401, "Send the token as 'Authorization: Bearer TOKEN'.", {"WWW-Authenticate": "Bearer"})
        if (length := headers.get("content-length", "")).isdecimal() and float(length) > self._most_bytes:
            return self._too_large()
        if scope["method"] not in ("GET", "HEAD") and self._in_hand >= self._options.max_queue:
            return refusal(429, "The server's queue is full. Try again shortly.", {"Retry-After": "1"})
        return None

    def _is_ours(self, host: str, scope: Scope) -> bool:
        name, (address, _) = _name_in(host), scope.get("server") or (None, None)
        return name is not None and (is_loopback(name) or name in self._names or name == address)

    def _is_own_page(self, origin: str, host: str) -> bool:
        """A proxy may put its own Host in place of the page's."""
        place = origin.partition("://")[2]
        return place.lower() == host.lower() or _name_in(place) in map(_name_in, self._options.allow_host)

    async def _with_body(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A body need not say its length beforehand, nor ever end."""
        body, has_more, refused = bytearray(), True, None
        try:
            async with asyncio.timeout(_SECONDS_TO_UPLOAD):
                while has_more and len(body) <= self._most_bytes:
                    if (message := await receive())["type"] == "http.disconnect":
                        return None
                    body += message.get("body", b"")
                    has_more = message.get("more_body", False)
        except TimeoutError:
            refused = refusal(408, f"The request did not arrive within {_SECONDS_TO_UPLOAD} seconds.")
        if refused is not None or len(body) > self._most_bytes:
            return await (refused or self._too_large())(scope, receive, send)
        unread, gone = [{"type": "http.request", "body": bytes(body)}], asyncio.Event()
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


def _name_in(host: str) -> str | None:
    """Without its port."""
    try:
        parts = urlsplit(f"//{host}")
        return parts.hostname if parts.netloc == host and parts.username is None and parts.port != 0 else None
    except ValueError:
        return None
