"""The HTTP API, against the Python calls that it stands for."""

import asyncio
import io
import json
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import openai
import pytest
from PIL import Image

import diptych
from diptych.models.encoder import Encoder
from diptych.serving.worker import Worker
from tests.pictures import noise
from tests.runs import EXACT
from tests.serving import encoded, serving

TEXTS = ["a red disc", "a blue bar", "ein grünes 形"]


@pytest.fixture(scope="module")
def api(shelf):
    with serving(*(shelf / name for name in "shapes shapes.index talker.index writer vqa match".split())) as client:
        yield client


@pytest.fixture
def photo(shapes):
    return shapes / "images/test-red-bar-0.png"


def test_it_says_what_its_models_can_do(api):
    catalogue = api("/api/models")
    assert {one["name"]: one["verbs"] for one in catalogue["models"]} == {
        "shapes": ["embed", "classify"],
        "talker": ["caption", "ask", "chat", "embed"],
        "writer": ["caption"],
        "vqa": ["ask"],
        "match": ["ask", "rerank"],
    }
    assert [(one["name"], one["model"]) for one in catalogue["indexes"]] == [
        ("shapes.index", "shapes"),
        ("talker.index", "talker"),
    ]
    assert api("/health") == {"status": "ok"}
    paths = api("/openapi.json")["paths"]
    assert {"/health", "/v1/embeddings", "/api/search", "/api/chat"} < paths.keys()
    assert "422" not in paths["/api/search"]["post"]["responses"]
    assert api.send("/docs")[0] == 404


def test_the_openai_client_gets_the_models_embeddings(api, shelf):
    expected = diptych.load(shelf / "shapes", **EXACT).embed_texts(TEXTS)
    local = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{api.url}/v1", api_key="none", max_retries=0, http_client=local) as client:
        assert [one.id for one in client.models.list()] == ["shapes", "talker"]
        for options in ({}, {"encoding_format": "float", "dimensions": expected.shape[1]}):
            answer = client.embeddings.create(model="shapes", input=TEXTS, **options)
            np.testing.assert_allclose([one.embedding for one in answer.data], expected, atol=1e-5)
        assert [one.index for one in answer.data] == [0, 1, 2] and answer.usage.total_tokens >= 9
        assert "1 of 1 texts" in client.embeddings.create(model="shapes", input="red " * 500).notes[0]
        with pytest.raises(openai.NotFoundError, match="Did you mean"):
            client.embeddings.create(model="shape", input="a")
        for wrong in ({"input": [[1, 2]]}, {"input": []}, {"input": ""}, {"input": "a", "dimensions": 3}):
            with pytest.raises(openai.BadRequestError):
                client.embeddings.create(model="shapes", **wrong)


def test_each_route_equals_its_python_call(api, shelf, photo):
    image, model = encoded(photo), diptych.load(shelf / "shapes", **EXACT)
    embeddings = api("/api/embed", {"model": "shapes", "images": [f"data:image/png;base64,{image}"], "texts": ["a"]})
    np.testing.assert_allclose(embeddings["images"], model.embed_images([photo]), atol=1e-5)
    for several in (False, True):
        scores = api("/api/classify", {"image": image, "labels": TEXTS, "multi_label": several})["scores"]
        (expected,) = model.classify([photo], TEXTS, multi_label=several)
        assert list(scores) == list(expected) and scores == pytest.approx(expected, abs=1e-4)
    for name, options in (("writer", {"lang": "de"}), ("writer", {}), ("talker", {})):
        (expected,) = diptych.load(shelf / name, **EXACT).caption([photo], **options)
        assert api("/api/caption", {"model": name, "image": image} | options) == {"text": expected}
    for name in ("vqa", "talker"):
        expected = diptych.ask(shelf / name, photo, "what colour?", **EXACT)
        answer = api("/api/ask", {"model": name, "image": image, "text": "what colour?"})
        assert answer["answer"] == expected["answer"]
        assert answer["confidence"] == pytest.approx(expected["confidence"], abs=2e-3)


def test_search_by_text_by_upload_and_by_a_hit(api, shelf, photo):
    searcher, where = diptych.Searcher(shelf / "shapes.index", **EXACT), ["caption~bar"]

    def found(**query):
        return [one["image"] for one in api("/api/search", {"index": "shapes.index", "top": 4} | query)["hits"]]

    def expected(query, **options):
        return [one["image"] for one in searcher.search(query, top=4, **options)]

    assert found(text="a red bar", where=where) == expected("a red bar", where=where)
    assert found(text="a red bar", rerank="match") == expected("a red bar", rerank=shelf / "match")
    assert found(image=encoded(photo)) == expected(photo)
    (hit,) = api("/api/search", {"index": "shapes.index", "image": encoded(photo), "top": 1})["hits"]
    assert found(image={"index": "talker.index", "id": hit["id"]}) == expected(photo)
    status, headers, content = api.send(f"/api/picture?index=shapes.index&id={hit['id']}&size=16")
    assert (status, headers["content-type"], Image.open(io.BytesIO(content)).size) == (200, "image/jpeg", (16, 13))


def test_a_chat_of_two_turns_equals_a_conversation(api, shelf, photo):
    request, messages = {"index": "talker.index", "picture": "force"}, []
    with mock.patch.object(diptych.Grounded, "paint", lambda model, states, seeds, options: [noise(0)] * len(seeds)):
        talk = diptych.load(shelf / "talker", **EXACT).conversation(shelf / "talker.index", picture="force")
        for said, parts in (([photo], [{"image": encoded(photo)}]), ("a blue disc", [{"text": "a blue disc"}])):
            messages.append({"role": "user", "parts": parts})
            reply, expected = api("/api/chat", request | {"messages": messages}), talk.say(said)
            assert reply["text"] == expected.text
            assert reply["parts"][-1]["score"] == pytest.approx(expected.pictures[-1].score, abs=1e-3)
            streamed = api.send("/api/chat", request | {"messages": messages, "stream": True})[2]
            *pieces, last = map(json.loads, streamed.splitlines())
            assert last["reply"]["text"] == reply["text"] == "".join(one["part"].get("text", "") for one in pieces)
            messages.append({"role": "model", "parts": reply["parts"]})
        assert api("/api/chat", {"picture": "force", "messages": messages[:1]})["parts"] == messages[1]["parts"]
    assert "user's" in api("/api/chat", request | {"messages": messages, "stream": True}, 400)
    assert "other weights" in api("/api/chat", {"index": "shapes.index", "messages": messages[:1]}, 400)


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/api/search", {"text": "a"}, 400, "Name the index"),
        ("/api/search", {"index": "shapes.index"}, 400, "either a text or an image"),
        ("/api/search", {"index": "shapes.index", "text": "a", "where": ["colour=red"]}, 400, "no column 'colour'"),
        ("/api/search", {"index": "shapes.index", "text": "a", "top": 0}, 400, "top:"),
        ("/api/search", {"index": "shapes.index", "txet": "a"}, 400, "txet"),
        (
            "/api/search",
            {"index": "shapes.index", "image": {"index": "shapes.index", "id": "0" * 32}},
            404,
            "no image",
        ),
        ("/api/search", b"{", 400, "JSON"),
        ("/api/search", b"[" * 100_000, 400, "body"),
        ("/api/embed", b'{"model": "shapes", "texts": ["\\ud800"]}', 400, "texts"),
        ("/api/classify", {"image": "photos/a.jpg", "labels": ["a", "b"]}, 400, "Paths and links are not read"),
        ("/api/classify", {"image": "AAAA", "labels": ["a", "b"]}, 400, "not a JPEG"),
        ("/api/classify", {"image": "AAAA", "labels": ["a"]}, 400, "two labels"),
        ("/api/caption", {"model": "shapes", "image": "AAAA"}, 404, "writer, talker"),
        ("/api/picture?index=shapes.index&id=../train.csv", None, 400, "id:"),
        ("/static/..%2Froutes.py", None, 404, ""),
    ],
    ids=range(15),
)
def test_bad_requests_are_told_why(api, path, body, status, message):
    assert message in api(path, body, status)


def test_foreign_hosts_and_pages_are_refused(api):
    for host in ("pictures.example", f"pictures.example:{api.port}", "localhost.example", "x@localhost", ""):
        assert "does not answer" in api("/api/models", status=400, host=host)
    for host in ("localhost", f"LOCALHOST:{api.port}", "[::1]:80"):
        assert api("/health", host=host)
    for origin in ("http://pictures.example", "null", "http://127.0.0.1:1"):
        assert "other sites" in api("/api/embed", {"texts": ["a"]}, 403, origin=origin)
    assert "default-src 'self'" in api.send("/", origin=api.url)[1]["content-security-policy"]


def test_a_token_and_the_upload_limit(shelf, monkeypatch):
    for options in ({"host": "0.0.0.0"}, {"host": "::"}, {"allow_host": "pictures.example"}):
        with pytest.raises(diptych.InputError, match="DIPTYCH_TOKEN"):
            diptych.serve(shelf / "shapes", **options)
    monkeypatch.setenv("DIPTYCH_TOKEN", "sesame")
    with serving(shelf / "shapes", max_upload=0.01, allow_host="pictures.example") as api:
        own = {"authorization": "Bearer sesame"}
        for path, headers in (
            ("/api/models", {}),
            ("/openapi.json", {}),
            ("/v1/models", {"authorization": "Bearer é"}),
        ):
            assert "token" in api(path, status=401, **headers)
        assert [api.send(path)[0] for path in ("/", "/health", "/static/page.js")] == [200] * 3
        assert api("/v1/embeddings", {"input": "a"}, host="pictures.example:443", **own)["model"] == "shapes"
        large = json.dumps({"input": "a" * 11_000}).encode()
        for body in (large, iter([large])):  # with its length, and chunked
            assert "0.01 MB" in api("/v1/embeddings", body, 413, **own)
        with pytest.raises(diptych.InputError, match="Cannot listen"):
            diptych.serve(shelf / "shapes", port=api.port)


def test_waiting_requests_are_batched_and_the_queue_is_bounded(shelf):
    sizes, gate, plain = [], threading.Event(), Encoder.embed_texts

    def held(model, texts):
        sizes.append(len(texts))
        gate.wait(30)
        return plain(model, texts)

    def wait_until(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    texts = [f"shape {'red ' * number}" for number in range(9)]
    expected = diptych.load(shelf / "shapes", **EXACT).embed_texts(texts)
    with serving(shelf / "shapes", max_queue=6) as api, mock.patch.object(Encoder, "embed_texts", held):
        with ThreadPoolExecutor(9) as pool:
            requested = [pool.submit(api.send, "/v1/embeddings", {"input": texts[0]})]
            wait_until(lambda: sizes)
            requested += [pool.submit(api.send, "/v1/embeddings", {"input": text}) for text in texts[1:]]
            wait_until(lambda: sum(one.done() for one in requested) == 3)
            assert api("/health")
            gate.set()
        answers = [one.result() for one in requested]
        assert sorted(status for status, _, _ in answers) == [200] * 6 + [429] * 3 and sizes == [1, 5]
        for (status, headers, content), embedding in zip(answers, expected, strict=True):
            if status == 200:
                np.testing.assert_allclose(json.loads(content)["data"][0]["embedding"], embedding, atol=1e-5)
            assert status == 200 or headers["retry-after"] == "1"

        gate.clear()  # A client that leaves gives its place up, and its text is never embedded.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(api, "/v1/embeddings", {"input": "first"})
            wait_until(lambda: len(sizes) == 3)
            request = b"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            for _ in range(8):
                with socket.create_connection(("127.0.0.1", api.port)) as leaving:
                    leaving.sendall(request + b'Content-Length: 13\r\n\r\n{"input":"a"}')
                    api("/health")
            wait_until(lambda: api.send("/v1/embeddings", b"{}")[0] == 400)
            gate.set()
        assert api("/v1/embeddings", {"input": ["a", "b"]}) and sizes[3:] == [2]


def test_one_bad_item_fails_only_its_request_and_long_ones_take_turns():
    worker, batches = Worker(batch_size=4), []

    def halves(items):
        batches.append(list(items))
        time.sleep(0.02)
        return [1 / item for item in items]

    async def ask():
        requests = [list(range(1, 11)), [0], [2], [4]]
        return await asyncio.gather(*(worker.batched("kind", halves, one) for one in requests), return_exceptions=True)

    long, failed, *short = asyncio.run(ask())
    worker.close()
    assert (long, type(failed), short) == ([1 / one for one in range(1, 11)], ZeroDivisionError, [[0.5], [0.25]])
    assert max(map(len, batches)) == 4 and batches[-1] == [9, 10]


def test_only_what_was_indexed_is_served_and_updates_are_seen(shelf, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for number in range(3):
        noise(number).save(photos / f"{number}.png")
    model = shutil.copytree(shelf / "shapes", tmp_path / "model")
    diptych.index(model, photos, out=tmp_path / "index", **EXACT)
    moved = model.rename(tmp_path / "moved")
    with pytest.raises(diptych.InputError, match="Serve it beside"), serving(tmp_path / "index"):
        pass
    with serving(tmp_path / "index", moved) as api:
        ids = {one["image"][-5]: one["id"] for one in api("/api/search", {"text": "a"})["hits"]}
        noise(9).save(photos / "0.png")
        (photos / "1.png").unlink()
        assert [api.send(f"/api/picture?id={ids[one]}")[0] for one in "012"] == [404, 404, 200]
        diptych.index(moved, photos, out=tmp_path / "index", **EXACT)
        hits = api("/api/search", {"text": "a"})["hits"]
        assert [api.send(f"/api/picture?id={one['id']}")[0] for one in hits] == [200, 200]
