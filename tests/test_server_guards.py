"""What a client cannot take from the server, or learn from it."""

import base64
import shutil
import socket
from contextlib import ExitStack

import pytest

import diptych
from diptych.serving import uploads
from tests.runs import EXACT
from tests.serving import encoded, serving
from tests.test_decoding import blank_png

HEAD = b"POST /api/embed HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: 90000\r\n\r\n"


def stalled(api, stack, sent):
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", api.port), timeout=20))
    connection.sendall(HEAD + b" " * sent)
    assert api("/health")  # By now the server has read it.
    return connection


@pytest.mark.parametrize(("most_at_once", "sent"), [(512, 1), (4, 1), (512, 80_000)])
def test_stalled_uploads_lock_nobody_out(shelf, monkeypatch, most_at_once, sent):
    monkeypatch.setattr(uploads, "_MOST_AT_ONCE", most_at_once)
    with serving(shelf / "shapes", max_queue=2, max_upload=0.1) as api, ExitStack() as stack:
        first, *_ = (stalled(api, stack, sent) for _ in range(8))
        assert len(api("/api/embed", {"texts": ["a red disc"]})["texts"]) == 1
        if (most_at_once, sent) != (512, 1):  # Past the limit on their number or their memory, the oldest gives way.
            assert first.recv(100).startswith(b"HTTP/1.1 408")


def test_a_small_file_that_unpacks_far_is_refused(shelf):
    bomb = base64.b64encode(blank_png(13000, 13000)).decode()
    with serving(shelf / "shapes") as api:
        assert "MB, which is over the limit of 150.0 MB" in api("/api/embed", {"images": [bomb]}, status=400)


def test_errors_show_no_local_paths(shelf, shapes, tmp_path, capsys):
    photos = shutil.copytree(shapes / "images", tmp_path / "Dr Ada/photos")
    index = diptych.index(shelf / "shapes", photos / "val-*", out=tmp_path / "Dr Ada/index", **EXACT)["out"]
    with serving(index, shelf / "match") as api:
        found = api("/api/search", {"image": encoded(photos / "val-red-bar-0.png"), "min_score": 0.9999})
        assert [hit["copies"] for hit in found["hits"]] == [[]]
        shutil.rmtree(photos)
        messages = [api("/api/search", {"text": "a", "rerank": "match"}, status=400)]
        shutil.rmtree(tmp_path / "Dr Ada/index/pictures.lance/data")
        messages.append(api("/api/search", {"text": "a"}, status=400))
        assert "no column 'a/b'" in api("/api/search", {"text": "a", "where": ["a/b=1"]}, status=400)
    assert messages == ["The server cannot use one of its files. Its log has the cause."] * 2
    assert f"Cannot use the index {index}" in capsys.readouterr().err
