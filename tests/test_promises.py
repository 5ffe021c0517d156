"""What users have written or stored must keep working. Add to these tests; never edit them to pass."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import diptych
from tests.pictures import noise
from tests.runs import EXACT

# Model folders as each format version wrote them. In place of the weights, `expected.json` has
# their shapes, and the embeddings that `weights_for` gave when the version was released.
STORED = sorted((Path(__file__).parent / "formats").glob("model-v*"))


def weights_for(shapes):
    def waves(name, shape):
        return np.sin(np.arange(np.prod(shape)) ** 1.5 + zlib.crc32(name.encode()) % 100).reshape(shape)

    return {name: (0.3 * waves(name, shape)).astype(np.float32) for name, shape in shapes.items()}


def embeddings_of(folder):
    model = diptych.load(folder, **EXACT)
    return np.concatenate([model.embed_images([noise(0, (20, 30))]), model.embed_texts(["A red disc.", "a bar"])])


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_stored_models_give_the_same_embeddings(stored, tmp_path):
    folder = shutil.copytree(stored, tmp_path / "model")
    expected = json.loads((folder / "expected.json").read_text())
    save_file(weights_for(expected["shapes"]), folder / "model.safetensors")
    np.testing.assert_allclose(embeddings_of(folder), expected["embeddings"], atol=1e-4)


def test_the_stored_models_were_found():
    assert len(STORED) >= 2


def test_the_public_names_stay():
    functions = {"blend", "cache", "check", "classify", "demo", "embed", "evaluate", "load", "train_clip"}
    assert functions | {"DiptychError", "Encoder", "InputError", "TrainingError"} <= set(diptych.__all__)
    assert all(callable(getattr(diptych, name)) for name in diptych.__all__)
