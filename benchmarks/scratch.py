"""The `small` preset from scratch on Flickr8k, from files to result, in a given time. Prints Markdown.

The folder has train.csv, val.csv and test.csv. Flags that this script does not know go to the contender's own command.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import peer_scratch
from measuring import diptych
from turns import Contender, ending


class Finish(NamedTuple):
    minutes: float
    steps: int
    val: float  # mean recall
    test: float


def ours(folder: Path, scratch: Path, minutes: float, seed: int, flags: Sequence[object]) -> Finish:
    """The last checkpoint is scored, as open_clip's is. Scoring the test set is free."""
    sets = folder / "train.csv", "--holdout", 0, "--test", folder / "val.csv"
    usual = "--arch", "small", "--device", "cpu", "--precision", "fp32", "--minutes", minutes, "--seed", seed
    run = diptych("train", "clip", *sets, *usual, *flags, "--out", scratch / "run")
    test = diptych("eval", scratch / "run", folder / "test.csv")
    return Finish(run["minutes"], run["steps"], run["after"]["mean_recall"], test["mean_recall"])


def open_clip(folder: Path, scratch: Path, steps: int, seed: int, flags: list[str]) -> Finish:
    """Its shard, its tokenizer and its scoring are free."""
    batch = int(flags[flags.index("--batch-size") + 1]) if "--batch-size" in flags else 64
    peer_scratch.prepare(folder / "train.csv", scratch)
    usual = peer_scratch.peer_flags(scratch, scratch / "run", steps, batch, "cpu", seed)
    command = ["-m", "open_clip_train.main", *usual, "--log-every-n-steps", steps, *flags]
    with ending([run := Contender("run", command, scratch / "run.log", "Train Epoch: ")]):
        run.run_until(lambda: False)
    model = peer_scratch.PeerModel(scratch, scratch / "run", "cpu")
    return Finish(run.clock / 60, steps, model.mean_recall(folder / "val.csv"), model.mean_recall(folder / "test.csv"))


def main() -> None:
    contenders = {"diptych": ours, "open_clip": open_clip}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("contender", choices=contenders)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, default=10, help="for Diptych")
    parser.add_argument("--steps", type=int, default=1600, help="for open_clip, whose schedule takes no time")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments, flags = parser.parse_known_args()
    length = arguments.minutes if arguments.contender == "diptych" else arguments.steps
    print("|Run by|Flags|Seed|Minutes|Steps|Validation|Test|\n|-|-|-|-|-|-|-|")
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            run = contenders[arguments.contender](arguments.folder, Path(scratch), length, seed, flags)
        cells = f"{run.minutes:.1f}|{run.steps:,}|{run.val:.2f}|{run.test:.2f}"
        print(f"|{arguments.contender}|`{' '.join(flags)}`|{seed}|{cells}|", flush=True)


if __name__ == "__main__":
    main()
