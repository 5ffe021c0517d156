"""Clients that embed one caption at a time through `diptych serve`, against `embed_texts` in this process.

The two take turns. The server is started here, on loopback, and its memory is read after each turn. Prints Markdown.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import psutil
from measuring import ratio_of

import diptych
from diptych.allocator import keep_freed_memory
from diptych.data.config import DataOptions
from diptych.data.reading import read_dataset


def client(port: int, texts: Iterator[str], until: float) -> Counter[int]:
    statuses = Counter[int]()
    with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        while time.perf_counter() < until:
            body = json.dumps({"input": next(texts), "encoding_format": "base64"})
            connection.request("POST", "/v1/embeddings", body, {"Content-Type": "application/json"})
            (response := connection.getresponse()).read()
            statuses[response.status] += 1
    return statuses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("table", help="pairs, whose captions are sent")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--minutes", type=float, default=5, help="of load in all")
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    texts = itertools.cycle(read_dataset(arguments.table, DataOptions()).captions)
    keep_freed_memory()
    model, seconds = diptych.load(arguments.model), 60 * arguments.minutes / arguments.turns
    model.embed_texts([next(texts)])
    served, direct, memory, statuses = [], [], [], Counter[int]()
    command = [sys.executable, "-m", "diptych", "serve", arguments.model, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = int(server.stdout.readline().rpartition(":")[2])
            for _ in range(arguments.turns):
                began = time.perf_counter()
                with ThreadPoolExecutor(arguments.clients) as pool:
                    clients = [pool.submit(client, port, texts, began + seconds) for _ in range(arguments.clients)]
                answers = sum((one.result() for one in clients), Counter[int]())
                served.append(answers[200] / (time.perf_counter() - began))
                statuses += answers
                memory.append(psutil.Process(server.pid).memory_info().rss / 1e6)
                began, count = time.perf_counter(), 0
                while time.perf_counter() < began + seconds / 12:
                    count += len(model.embed_texts([next(texts)]))
                direct.append(count / (time.perf_counter() - began))
        finally:
            server.terminate()
    print("|Requests|Failed|Served, a second|One by one|Ratio|Memory after each turn, MB|\n|-|-|-|-|-|-|")
    print(
        f"|{statuses.total():,}|{statuses.total() - statuses[200]}|{statistics.median(served):.1f}"
        f"|{statistics.median(direct):.1f}|{ratio_of(served, direct)}"
        f"|{', '.join(f'{one:,.0f}' for one in memory)}|"
    )


if __name__ == "__main__":
    main()
