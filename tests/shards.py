"""Shards, and a loopback server that drops its connections."""

import http.server
import io
import tarfile
import threading
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from tests.pictures import noise


def png(number):
    content = io.BytesIO()
    noise(number, (16, 16)).save(content, "PNG")
    return content.getvalue()


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, content in members:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return path


def members_of(numbers):
    return [pair for one in numbers for pair in ((f"{one}.png", png(one)), (f"{one}.txt", f"number {one}".encode()))]


def write_shards(folder, sizes):
    """Samples numbered from 0, each with an image and a caption of its own."""
    folder.mkdir(exist_ok=True)
    for place, size in enumerate(sizes):
        write_tar(folder / f"{place:02}.tar", members_of(range(sum(sizes[:place]), sum(sizes[:place]) + size)))
    return folder


@contextmanager
def serving(folder, ranges=True, drops=0):
    """Yields the server, with its `url`. The first `drops` answers for each shard break off halfway."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = Path(folder, urlsplit(self.path).path.lstrip("/"))
            if server.status or not path.is_file():
                self.send_error(server.status or 404)
                return
            start = int(self.headers["Range"][6:-1]) if ranges and self.headers["Range"] else 0
            content = path.read_bytes()[start:]
            server.requests.append((path.name, start))
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            is_dropped = path.suffix == ".tar" and sum(name == path.name for name, _ in server.requests) <= drops
            self.wfile.write(content[: len(content) // 2] if is_dropped else content)

        def log_message(self, *_):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.url, server.requests, server.status = f"http://127.0.0.1:{server.server_port}", [], None
    server.handle_error = lambda *_: None  # A reader may hang up early.
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
