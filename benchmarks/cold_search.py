"""One `diptych search` from a cold start, with a model and with its ONNX export.

    python benchmarks/cold_search.py MODEL EXPORT INDEX --peer RELEASED/src

Each search is a new process, timed from its start to its exit, and the contenders take turns. An untimed first round
puts their files in the system's cache. The peer is another checkout's `src`, which searches with MODEL.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[1] / "src"


@dataclass
class Contender:
    name: str
    source: Path
    model: str
    index: Path
    seconds: list[float] = field(default_factory=list)

    def search(self, query: str) -> list[str]:
        command = [sys.executable, "-m", "diptych", "search", str(self.index), query, "--model", self.model, "--json"]
        variables = os.environ | {"PYTHONPATH": str(self.source)}
        began = time.perf_counter()
        finished = subprocess.run(command, env=variables, capture_output=True, text=True)
        self.seconds.append(time.perf_counter() - began)
        if finished.returncode:
            sys.exit(f"{self.name} failed: {finished.stderr}")
        return [hit["image"] for hit in json.loads(finished.stdout)["hits"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("export")
    parser.add_argument("index", type=Path, help="made with MODEL")
    parser.add_argument("--peer", type=Path, help="the src folder of the release to compare with")
    parser.add_argument("--peer-index", type=Path, help="the same images, if the peer cannot read INDEX's format")
    parser.add_argument("--query", default="a dog runs on the beach")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    contenders = [
        Contender("torch", SOURCE, options.model, options.index),
        Contender("ONNX", SOURCE, options.export, options.index),
    ]
    if options.peer is not None:
        if not (options.peer / "diptych").is_dir():  # The installed package would run in its place.
            parser.error(f"{options.peer} holds no diptych package")
        peer_index = options.peer_index or options.index
        contenders.insert(0, Contender("peer, torch", options.peer.resolve(), options.model, peer_index))
    hits = [contender.search(options.query) for contender in contenders]
    for contender in contenders:
        contender.seconds.clear()
    for _ in range(options.rounds):
        for contender in contenders:
            contender.search(options.query)

    print("|Search|Seconds (fastest to slowest)|Faster than the first by|Hits shared with the first|\n|-|-|-|-|")
    for contender, found in zip(contenders, hits, strict=True):
        seconds = contender.seconds
        speedup = statistics.median(first / own for first, own in zip(contenders[0].seconds, seconds, strict=True))
        spread = f"{statistics.median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})"
        print(f"|{contender.name}|{spread}|{speedup:.2f}×|{len(set(found) & set(hits[0]))} of {len(hits[0])}|")


if __name__ == "__main__":
    main()
