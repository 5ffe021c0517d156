"""Runs as the first release stored them. Their tensors are made here, from the shapes in `expected.json`."""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from diptych.engine.checkpoints import _seal
from diptych.files import checksum
from tests.pictures import noise, write_table
from tests.test_promises import weights_for, with_weights

FORMATS = Path(__file__).parent / "formats"
SENTENCES = [f"sentence number {number}" for number in range(150)]


def write_inputs(folder):
    """The bytes of a PPM file are the same under every version of Pillow, and so is the split."""
    for number in range(120):
        noise(number, (12, 12)).save(folder / f"{number}.ppm")
    write_table(
        folder / "labels.csv", [(f"{n}.ppm", ("disc", "bar", "red")[n % 3]) for n in range(120)], ("image", "label")
    )
    with_weights(FORMATS / "model-v1-clip", folder / "start")


def fill(run, tensors):
    for file, shapes in tensors.items():
        weights = weights_for(shapes)
        moments = {
            name: np.abs(one) if one.ndim else np.full((), 3, np.float32)
            for name, one in weights.items()
            if "/" in name
        }
        save_file(weights | moments, run / file)
    for path in run.glob("checkpoints/*/state.json"):
        stored = json.loads(path.read_text())
        content = {
            "state": stored["state"],
            "files": {name: checksum(path.with_name(name)) for name in stored["files"]},
        }
        path.write_text(json.dumps(stored | content | {"seal": _seal(content)}))


def restore(name, folder):
    """Into `folder`/run, beside its data and its starting model. Returns what that release gave."""
    write_inputs(folder)
    run = shutil.copytree(FORMATS / name, folder / "run")
    expected = json.loads((run / "expected.json").read_text())
    fill(run, expected["tensors"])
    return expected
