"""The page's workbench, driven through the API of a server that is started here, on loopback. Prints Markdown.

FOLDER has train.labels.csv and test.labels.csv, as grocery does. The first is indexed, and its labels are given only
as the simulated user gives them.
"""

import csv
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from index_speed import jittered
from measuring import run_job

import diptych
from diptych.commands.loading import with_cache
from diptych.files import digest
from diptych.indexing.browsing import Browser
from diptych.indexing.entries import Entry
from diptych.indexing.manifest import Manifest, is_index
from diptych.indexing.schema import Embedded
from diptych.indexing.store import Index
from diptych.indexing.writing import IndexWriter
from diptych.models.class_head import ClassHead
from diptych.models.config import DEFAULT_MODEL

BATCH = 24  # as on the page
GRID = 48
WANTED = 85
RANDOM_ORDERS = 3
LABELS_TIMED = 240


class Server:
    def __init__(self, port: int, process: psutil.Process) -> None:
        self.port = port
        self.process = process

    def __call__(self, path: str, body: dict[str, Any] | None = None) -> Any:
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=600)) as connection:
            content = None if body is None else json.dumps(body)
            method = "GET" if body is None else "POST"
            connection.request(method, f"/api/{path}", content, {"Content-Type": "application/json"})
            answer = (response := connection.getresponse()).read()
        assert response.status == 200, answer
        return answer if path.startswith("picture") else json.loads(answer)

    def train(self) -> Path:
        state = self("train", {})
        while state["training"]["is_running"]:
            time.sleep(0.1)
            state = self("labels")
        assert state["training"]["problem"] is None, state
        return Path(self("train")["folder"])


@contextmanager
def serving(index: Path) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "diptych", "serve", index, "--out", out, "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
            try:
                yield Server(int(server.stdout.readline().rpartition(":")[2]), psutil.Process(server.pid))
            finally:
                server.terminate()


def seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


class Jobs:
    def __init__(self, folder: Path, out: Path, _: list[str]) -> None:
        self.folder = folder
        self.out = out
        self.index = out / "index"
        self.encoder = with_cache(diptych.load(DEFAULT_MODEL, precision="int8"), fills=True)
        diptych.index(self.encoder, folder / "train.labels.csv", out=self.index)
        self.truths = {hit.key: hit.columns["label"] for hit in Index(self.index).shown_rows()}
        self.classes = sorted(set(self.truths.values()))

    def labels(self) -> None:
        """After each batch, Train is pressed and its model is scored on the test set."""
        with (self.folder / "test.labels.csv").open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))
        test = self.encoder.embed_images([self.folder / row["image"] for row in rows])

        def accuracy(run: Path) -> float:
            head = ClassHead.read(run / "model", test.shape[1])
            best = head.scores(test, head.labels).argmax(1)
            return 100 * statistics.mean(head.labels[own] == row["label"] for own, row in zip(best, rows, strict=True))

        with serving(self.index) as api:
            api("classes", {"names": self.classes})
            for seed in (None, *range(RANDOM_ORDERS)):
                order = np.random.default_rng(seed).permutation(sorted(self.truths)).tolist()
                curve = {}
                for count in range(BATCH, len(order), BATCH):
                    batch = order[count - BATCH : count]
                    if seed is None:
                        batch = [hit["id"] for hit in api("labels/queue", {"top": BATCH})["hits"]]
                    api("labels", {"labels": {key: self.truths[key] for key in batch}})
                    if count > len(self.classes):  # Before that, some classes cannot have an example.
                        curve[count] = accuracy(api.train())
                        if curve[count] >= WANTED:
                            break
                title = "The suggested order" if seed is None else f"Random order {seed + 1}"
                scores = ", ".join(f"{score:.1f} at {count}" for count, score in curve.items())
                print(f"|{title}|{max(curve)} labels for {WANTED}%: {scores}|", flush=True)
                api("labels", {"labels": dict.fromkeys(self.truths)})

    def speed(self) -> None:
        for rows in (10_000, 100_000):
            with serving(self._grown(rows)) as api:
                figures = ", ".join(f"{name} {value:.2f} s" for name, value in self._times(api).items())
                print(f"|{rows:,} images|{figures}; {api.process.memory_info().rss / 1e9:.2f} GB|", flush=True)

    def _times(self, api: Server) -> dict[str, float]:
        def grid() -> None:
            api("models")
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(api, [f"picture?id={hit['id']}" for hit in api("browse", {"top": GRID})["hits"]]))

        def median(call: Callable[[str], object], items: list[str]) -> float:
            return statistics.median(seconds(lambda item=item: call(item)) for item in items)

        def label(key: str) -> None:
            api("labels", {"labels": {key: self.truths[key]}})

        def retrain(key: str) -> None:
            label(key)
            api("labels/queue", {})

        keys = sorted(self.truths)
        times = {"first grid with its thumbnails": seconds(grid)}
        times["search"] = median(lambda text: api("search", {"text": text, "top": GRID}), self.classes[:7])
        api("labels", {"labels": {key: self.truths[key] for key in keys[:LABELS_TIMED]}})
        times["first suggestions"] = seconds(lambda: api("labels/queue", {}))
        times["a label"] = median(label, keys[-7:])
        times["a label, a new fit and the next batch"] = median(retrain, keys[-14:-7])
        times["first Train"] = seconds(api.train)
        times["Train again"] = seconds(api.train)
        return times | {"map": seconds(lambda: api("map"))}

    def _grown(self, rows: int) -> Path:
        """The real images come first. The others are mixed from their embeddings, and have no files."""
        folder = self.out / f"index-{rows}"
        if not is_index(folder):
            real = Browser(Index(self.index)).embedded().embeddings
            writer = IndexWriter(shutil.copytree(self.index, folder), Manifest.read(self.index))
            embeddings = jittered(real, rows - len(real), np.random.default_rng(0))
            names = [f"~made up/{number}.jpg" for number in range(len(embeddings))]
            pairs = zip(names, embeddings, strict=True)
            writer.add([(Entry("", name, b"", "", {}), Embedded(digest(name), row)) for name, row in pairs])
            writer.finish(None)
        return folder


if __name__ == "__main__":
    run_job(Jobs, __doc__, "|||\n|-|-|")
