"""The `small` preset from scratch on Flickr8k, from files to result, in a given time. Prints Markdown.

Flickr8k's folder has train.csv and val.csv. Flags that this script does not know go to the contender's own command.
"""

import argparse
import tempfile
from pathlib import Path

import peer_scratch
from measuring import diptych
from turns import Contender, ending

STEPS_TIMED = 20


def ours(folder: Path, scratch: Path, minutes: float, seed: int, flags: list[str]) -> tuple[float, int, float]:
    """The mean recall, the steps and the minutes. The last checkpoint is scored, as open_clip's is."""
    sets = folder / "train.csv", "--holdout", 0, "--test", folder / "val.csv"
    usual = "--arch", "small", "--device", "cpu", "--precision", "fp32", "--minutes", minutes, "--seed", seed
    run = diptych("train", "clip", *sets, *usual, *flags, "--out", scratch / "run")
    return run["after"]["mean_recall"], run["steps"], run["minutes"]


def open_clip(folder: Path, scratch: Path, minutes: float, seed: int, flags: list[str]) -> tuple[float, int, float]:
    """Its schedule needs a number of steps, so a short run is timed first. That and its scoring are free."""
    batch = int(flags[flags.index("--batch-size") + 1]) if "--batch-size" in flags else 64
    peer_scratch.prepare(folder / "train.csv", scratch)

    def contender(name: str, steps: int, log_every: int) -> Contender:
        usual = peer_scratch.peer_flags(scratch, scratch / name, steps, batch, "cpu", seed)
        command = ["-m", "open_clip_train.main", *usual, "--log-every-n-steps", log_every, *flags]
        return Contender(name, command, scratch / f"{name}.log", "Train Epoch: ")

    with ending([timed := contender("timed", 10**4, 1)]):
        timed.take_steps(2)
        steps = int((60 * minutes - timed.clock) / timed.take_steps(STEPS_TIMED))
    with ending([run := contender("run", steps, steps)]):
        run.run_until(lambda: False)
    return (
        peer_scratch.PeerModel(scratch, scratch / "run", "cpu").mean_recall(folder / "val.csv"),
        steps,
        run.clock / 60,
    )


def main() -> None:
    contenders = {"diptych": ours, "open_clip": open_clip}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("contender", choices=contenders)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seeds", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    print("|Run by|Flags|Seed|Minutes|Steps|Mean recall|\n|-|-|-|-|-|-|")
    for seed in range(arguments.seeds):
        with tempfile.TemporaryDirectory() as scratch:
            run = contenders[arguments.contender]
            recall, steps, minutes = run(arguments.folder, Path(scratch), arguments.minutes, seed, flags)
        print(f"|{arguments.contender}|`{' '.join(flags)}`|{seed}|{minutes:.1f}|{steps:,}|{recall:.1f}|", flush=True)


if __name__ == "__main__":
    main()
