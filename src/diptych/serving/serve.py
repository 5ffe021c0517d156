"""`diptych serve`."""

import os
import socket
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from diptych import console
from diptych.errors import InputError, require_extra
from diptych.options import as_list
from diptych.serving.config import ServeOptions, is_loopback

if TYPE_CHECKING:
    from uvicorn import Server

_MOST_CONNECTIONS = 1000
_SECONDS_TO_FINISH = 5
_SECONDS_KEPT_OPEN = 75


def serve(models: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], **options: Any) -> None:
    """Serve models, indexes and images until Ctrl-C. `options` are the flags of `diptych serve`, such as `port`."""
    parsed = ServeOptions.parse(options).with_token()
    names = as_list(models)
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError("Give what to serve: models, indexes, or folders or tables of images.")
    for module in ("fastapi", "uvicorn"):
        require_extra(module, "serve")
    from diptych.serving.plain_data import is_plain_data

    with closing(bound(parsed)) as listener:  # A port in use should not wait for the models.
        server = server_for(names, parsed)
        listener.listen()
        host, port = listener.getsockname()[:2]
        if not is_loopback(host):
            console.warn(
                "The token and the images travel unencrypted. Beyond a trusted network, put a TLS proxy first."
            )
        if host in ("0.0.0.0", "::"):
            host = "localhost"
        elif ":" in host:
            host = f"[{host}]"
        print(f"Serving at http://{host}:{port}", flush=True)
        if parsed.out is None and any(map(is_plain_data, names)):
            console.note("To label these images and train on them, give a folder for that as --out.")
        console.note("Ctrl-C stops it.")
        with suppress(KeyboardInterrupt):
            server.run([listener])


def bound(options: ServeOptions) -> socket.socket:
    host = "127.0.0.1" if options.host.lower() == "localhost" else options.host
    # Only if the protocol is named does asyncio turn off Nagle's algorithm, which would delay each answer by 40 ms.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        if os.name == "posix":  # On Windows this would let two servers share a port.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, options.port))
    except (OSError, TypeError) as error:
        listener.close()
        cause = getattr(error, "strerror", error)
        raise InputError(f"Cannot listen on {host}:{options.port}: {cause}. Give another --port or --host.") from error
    return listener


def server_for(names: Sequence[str], options: ServeOptions) -> "Server":
    import uvicorn

    from diptych.serving.registry import ModelRegistry
    from diptych.serving.routes import build_app

    config = uvicorn.Config(
        build_app(ModelRegistry(names, options), options),
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        ws="none",
        limit_concurrency=_MOST_CONNECTIONS + options.max_queue,
        timeout_keep_alive=_SECONDS_KEPT_OPEN,
        timeout_graceful_shutdown=_SECONDS_TO_FINISH,
    )
    return uvicorn.Server(config)
