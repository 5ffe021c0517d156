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
        # A square root is exact on every processor. The last bit of a power is not, and would change the fingerprints.
        places = np.arange(np.prod(shape))
        return np.sin(places * np.sqrt(places) + zlib.crc32(name.encode()) % 100).reshape(shape)

    return {name: (0.3 * waves(name, shape)).astype(np.float32) for name, shape in shapes.items()}


def embeddings_of(folder):
    model = diptych.load(folder, **EXACT)
    return np.concatenate([model.embed_images([noise(0, (20, 30))]), model.embed_texts(["A red disc.", "a bar"])])


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_stored_models_give_the_same_embeddings(stored, tmp_path):
    expected = with_weights(stored, folder := tmp_path / "model")
    np.testing.assert_allclose(embeddings_of(folder), expected["embeddings"], atol=1e-4)


def with_weights(stored, folder):
    """A model that has an encoder gets a stored one."""
    shutil.copytree(stored, folder)
    expected = json.loads((folder / "expected.json").read_text())
    whole = {name: np.array(values) for name, values in expected.get("whole_numbers", {}).items()}
    weights = weights_for(expected["shapes"])
    positive = {name: 1 + np.abs(weights[name]) for name in weights.keys() & {"used_tokens", "regions.deviation"}}
    save_file(weights | positive | whole, folder / expected.get("file", "model.safetensors"))
    if "base" in expected:
        with_weights(stored.with_name(expected["base"]), folder / "base")
    if "encoder" in expected:
        with_weights(stored.with_name(expected["encoder"]), folder / "encoder")
    if "lm" in expected:
        with_weights(stored.with_name(expected["lm"]), folder / "lm")
    return expected


def outputs_of(folder):
    model = diptych.load(folder, **EXACT)
    short = {"max_length": 6} if isinstance(model, diptych.VisionLanguageModel) else {}
    if isinstance(model, diptych.Grounded) and model.network.config.is_sighted:
        return [[round(float(value), 2) for value in model.embed_texts(["a red disc"])[0]], outputs_of(folder / "lm")]
    if isinstance(model, diptych.Grounded | diptych.VisionLanguageModel):
        return [
            model.caption([noise(0)], sample=True, min_length=4, **short),
            round(model.log_likelihood([noise(1), "a red disc"]), 2),
        ]
    if isinstance(model, diptych.Captioner):
        return [model.caption([noise(0), noise(1)], lang=lang, sample=True) for lang in model.languages]
    return [[answer, round(confidence, 3)] for answer, confidence in model.ask(noise(0), "a disc or a bar")]


@pytest.mark.parametrize("name", ["captioner-v1", "fusion-v1", "grounded-v1", "vlm-v2", "grounded-v2-sighted"])
def test_stored_models_give_the_same_words(name, tmp_path):
    expected = with_weights(Path(__file__).parent / "formats" / name, tmp_path / "model")
    assert outputs_of(tmp_path / "model") == expected["outputs"]


@pytest.mark.parametrize("name", ["model-v1-clip", "grounded-v1"])
def test_stored_indexes_open_with_their_models(name, tmp_path):
    with_weights(Path(__file__).parent / "formats" / name, tmp_path / "model")
    index = shutil.copytree(Path(__file__).parent / "formats" / f"index-v1-of-{name}", tmp_path / "index")
    expected = json.loads((index / "expected.json").read_text())
    hits = diptych.search(index, "a red disc", where="year>2000", **EXACT)["hits"]
    assert [one["columns"] for one in hits] == expected["columns"]
    assert [one["score"] for one in hits] == pytest.approx(expected["scores"], abs=1e-3)


def stored_classifier(folder):
    """Its encoder has a correction for hubs."""
    expected = with_weights(Path(__file__).parent / "formats/classifier-v2", folder)
    np.savez(folder / "classifier.npz", **weights_for(expected["head_shapes"]), **expected["head"])
    np.savez(folder / "encoder/hubs.npz", **weights_for(expected["hubs_shapes"]), **expected["hubs"])
    encoder = diptych.load(folder / "encoder", **EXACT)
    (scores,) = diptych.load(folder, **EXACT).classify([noise(0)])
    return expected, scores | {"penalty": float(encoder.hubs.penalties(encoder.embed_images([noise(0)]))[0])}


def test_a_stored_classifier_gives_the_same_scores(tmp_path):
    expected, outputs = stored_classifier(tmp_path / "model")
    assert outputs == pytest.approx(expected["outputs"], abs=1e-4)


def test_the_stored_models_were_found():
    assert len(STORED) >= 2


def test_the_public_names_stay():
    functions = {"blend", "cache", "check", "classify", "demo", "embed", "evaluate", "load", "train_clip"}
    functions |= {"ask", "caption", "export", "pack", "shrink", "train_caption", "train_fusion"}
    functions |= {"chat", "index", "search", "train_ground"}
    functions |= {"push", "serve", "tune"}
    functions |= {"audit", "train_classifier"}
    functions |= {"train_vlm", "VisionLanguageModel"}
    classes = {
        "Progress",
        "Grounded",
        "Searcher",
        "Captioner",
        "DiptychError",
        "Encoder",
        "Fusion",
        "InputError",
        "TrainingError",
    }
    assert functions | classes <= set(diptych.__all__)
    assert all(callable(getattr(diptych, name)) for name in diptych.__all__)
