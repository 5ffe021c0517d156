import gc
import os
import shutil

import pytest
import torch
from hypothesis import settings

from tests import cases as case_files
from tests import checkpoints, pictures

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
os.environ["TOKENIZERS_PARALLELISM"] = "false"


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Runs collect garbage often, and each time would walk through all that the libraries have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """A feature cache of the test's own, and the same random numbers every time."""
    monkeypatch.setenv("DIPTYCH_CACHE", str(tmp_path / "feature-cache"))
    monkeypatch.delenv("DIPTYCH_CACHE_GB", raising=False)
    monkeypatch.delenv("DIPTYCH_QUIET", raising=False)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A folder with train.csv, val.csv, test.csv and labels.csv of coloured shapes."""
    return pictures.write_shapes(tmp_path_factory.mktemp("shapes"))


@pytest.fixture(scope="session")
def cases(shapes, tmp_path_factory):
    """A folder of tables for every fusion task, about the shapes, with their regions in `regions/`."""
    return case_files.write_cases(tmp_path_factory.mktemp("cases"), shapes)


@pytest.fixture(scope="session")
def hf(tmp_path_factory):
    """Tiny Transformers checkpoints with random weights, by family."""
    return checkpoints.Checkpoints(tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture(scope="session")
def trained(shapes, tmp_path_factory):
    """The result of a tiny model that has learned the shapes from scratch."""
    import diptych

    out = tmp_path_factory.mktemp("trained") / "run"
    sets = {"val": shapes / "val.csv", "test": shapes / "test.csv"}
    return diptych.train_clip(
        shapes / "train.csv", arch="tiny", out=out, steps=150, device="cpu", precision="fp32", **sets
    )


@pytest.fixture(scope="session")
def painter(hf, tmp_path_factory):
    return checkpoints.write_painter(tmp_path_factory.mktemp("painter"), hf)


@pytest.fixture(scope="session")
def grounded(shapes, hf, trained, painter, tmp_path_factory):
    """The result of a random language model that has learned to describe, find and ask for the shapes."""
    from tests.grounding import MAPPER, ground

    start = {"lm": hf["llama"], "encoder": trained["model"], "painter": painter, "test": shapes / "test.csv"}
    length = {"steps": 200, "lr": 0.01, "val_every": 100, "painted": 2, "paint_steps": 2}
    return ground(shapes, tmp_path_factory.mktemp("grounded") / "run", **start, **MAPPER, **length)


@pytest.fixture(scope="session")
def shelf(shapes, cases, hf, trained, grounded, tmp_path_factory):
    """A folder with a model of every kind, and two indexes."""
    import diptych
    from tests.runs import EXACT

    folder = tmp_path_factory.mktemp("shelf")
    for name, run in (("shapes", trained), ("talker", grounded)):
        shutil.copytree(run["model"], folder / name)
        diptych.index(folder / name, shapes / "test.csv", out=folder / f"{name}.index", **EXACT)
    rows = [(f"a {colour} shape", f"Form in Farbe {number}") for number, colour in enumerate(pictures.COLOURS)] * 3
    corpus = pictures.write_table(folder / "corpus.csv", rows, ("en", "de"))
    common = EXACT | {"encoder": trained["model"], "holdout": 0}
    diptych.train_caption(corpus, out=folder / "writer", arch="tiny", steps=40, lr=0.01, **common)
    for task in ("vqa", "match"):
        case_files.fuse(cases, task, folder / task, regions=None, val=None, **common)
    return folder
