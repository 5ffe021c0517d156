"""Training ViT-B/32 from scratch, from files to update: Diptych beside open_clip. Run it with `make bench`.

Each contender is the real training command in a process of its own. They take turns: one runs for
a step while the others are suspended, so all of them see the same state of the machine.
"""

import argparse
import csv
import io
import json
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

TOKENIZER = "google-bert/bert-base-uncased"
SHARD_ROWS = 4096


@dataclass
class Contender:
    name: str
    command: list[object]
    output: Path
    step_log: Path
    step_mark: str  # stands once in `step_log` for each finished step
    seconds: list[float] = field(default_factory=list)
    process: subprocess.Popen[bytes] | None = None

    def take_turn(self, steps: int) -> float:
        target, began = self._steps() + steps, time.perf_counter()
        if self.process is None:
            with self.output.open("wb") as output:
                command = [sys.executable, "-m", *map(str, self.command)]
                self.process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
        else:
            os.killpg(self.process.pid, signal.SIGCONT)
        while self._steps() < target:
            if self.process.poll() is not None:
                sys.exit(f"{self.name} ended early:\n{self.output.read_text()[-3000:]}")
            time.sleep(0.02)
        os.killpg(self.process.pid, signal.SIGSTOP)
        return time.perf_counter() - began

    def end(self) -> None:
        if self.process is not None and self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def _steps(self) -> int:
        return self.step_log.read_text().count(self.step_mark) if self.step_log.exists() else 0


def write_inputs(table: Path, folder: Path) -> None:
    """The same rows as a table with absolute paths and as a shard, and a B/32 that pads to the longest text."""
    import open_clip

    with table.open(encoding="utf-8") as file:
        rows = [(str((table.parent / row["image"]).resolve()), row["caption"]) for row in csv.DictReader(file)]
    with (folder / "pairs.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("image", "caption"), *rows])
    with tarfile.open(folder / "pairs.tar", "w") as shard:
        for number, (image, caption) in enumerate(rows[:: max(1, len(rows) // SHARD_ROWS)]):
            for suffix, content in (("jpg", Path(image).read_bytes()), ("txt", caption.encode())):
                member = tarfile.TarInfo(f"{number:06d}.{suffix}")
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))
    # open_clip's own tokenizer has no padding token, which texts of varying length need.
    config = open_clip.get_model_config("ViT-B-32") | {"custom_text": True}
    config["text_cfg"] |= {"variable_text": True, "hf_tokenizer_name": TOKENIZER, "vocab_size": 30522}
    config["text_cfg"] |= {"pad_id": 0, "pool_type": "eos", "eos_id": 102}
    (folder / "variable").mkdir()
    (folder / "variable/open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder / "variable")


def contenders(folder: Path, mask: float, batch_size: int, device: str, precision: str) -> list[Contender]:
    shared = ["--batch-size", batch_size, "--device", device, "--lr", 1e-4, "--epochs", 1]
    run = folder / f"diptych-{mask}"
    ours = ["diptych", "train", "clip", folder / "pairs.csv", "--arch", "B/32", "--tokenizer", TOKENIZER, *shared]
    ours += ["--precision", precision, "--mask", mask, "--random-crop", 0.9, "--clip-norm", 0, "--out", run]
    ours += ["--holdout", 0, "--log-every", 1, "--save-every", 10**6]
    found = [Contender("Diptych", ours, folder / "ours.log", run / "metrics.jsonl", '"kind": "train"')]

    theirs = ["open_clip_train.main", *shared, "--force-patch-dropout", mask, "--opt-kwargs", "fused=True"]
    theirs += ["--precision", {"fp32": "fp32", "bf16": "amp_bf16", "fp16": "amp"}[precision]]
    theirs += ["--workers", 1 if device == "cpu" else 8, "--log-every-n-steps", 1, "--logs", folder / "open_clip"]
    standard = ["--model", "ViT-B-32", "--train-data", folder / "pairs.csv", "--dataset-type", "csv"]
    standard += ["--csv-separator", ",", "--csv-img-key", "image", "--csv-caption-key", "caption"]
    bucketed = ["--model", f"local-dir:{folder / 'variable'}", "--train-data", folder / "pairs.tar"]
    bucketed += ["--dataset-type", "webdataset", "--dataset-resampled", "--train-num-samples", 10**6]
    bucketed += ["--length-bucketing", "--bucket-chunk", batch_size]
    compiled = ["--torchcompile", "--torchcompile-strategy", "blocks", "--torchcompile-dynamic"]
    variants = {
        "open_clip, standard config": standard,
        "open_clip, variable text and length bucketing": bucketed,
        "open_clip, the same and compiled": bucketed + compiled,
    }
    for number, (name, flags) in enumerate(variants.items()):
        log = folder / f"open_clip-{mask}-{number}.log"
        found.append(Contender(name, [*theirs, *flags, "--name", log.stem], log, log, "Train Epoch: "))
    return found


def main() -> None:
    import torch

    from diptych.models.runtime import choose_runtime

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a CSV with image and caption columns")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--masks", type=float, nargs="+", default=[0.0, 0.5])
    arguments = parser.parse_args()
    runtime = choose_runtime()
    steps = 1 if runtime.device.type == "cpu" else 20
    print(f"torch {torch.__version__}, {runtime.device}, {runtime.precision}, batch {arguments.batch_size}\n")
    print("|Patches dropped|Trainer|Pairs per second (slowest to fastest turn)|Diptych is faster by|\n|-|-|-|-|")
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(arguments.table, Path(scratch))
        for mask in arguments.masks:
            racing = contenders(Path(scratch), mask, arguments.batch_size, runtime.device.type, runtime.precision)
            try:
                for one in racing:
                    one.take_turn(steps)  # start-up, compiling and the optimiser's first allocation
                for _ in range(arguments.rounds):
                    for one in racing:
                        one.seconds.append(one.take_turn(steps))
            finally:
                for one in racing:
                    one.end()
            pairs = steps * arguments.batch_size
            for one in racing:
                speeds = [
                    pairs / seconds
                    for seconds in (sum(one.seconds) / len(one.seconds), max(one.seconds), min(one.seconds))
                ]
                ratio = "" if one is racing[0] else f"{sum(one.seconds) / sum(racing[0].seconds):.2f}×"
                print("|{:.0%}|{}|{:.2f} ({:.2f} to {:.2f})|{}|".format(mask, one.name, *speeds, ratio), flush=True)


if __name__ == "__main__":
    main()
