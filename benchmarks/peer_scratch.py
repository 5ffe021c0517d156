"""open_clip's command for a model of the shape of Diptych's `small` preset, and the scores of what it trains."""

import io
import json
import random
import tarfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from measuring import read_pairs
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from diptych.data.config import DataOptions
from diptych.data.media.images import ImageLike, open_image
from diptych.data.reading import read_dataset
from diptych.evaluation.matching import score_matching
from diptych.models.presets import PRESETS

PRESET = PRESETS["small"]
_SPECIAL = ["<pad>", "<start>", "<end>", "<unknown>"]


def prepare(table: Path, folder: Path) -> None:
    """A shuffled shard, a tokenizer of these captions and a config. open_clip is not charged their time."""
    rows = read_pairs(table)
    random.Random(0).shuffle(rows)
    folder.mkdir(parents=True, exist_ok=True)
    with tarfile.open(folder / "pairs.tar", "w") as shard:
        for number, (image, caption) in enumerate(rows):
            for suffix, content in (("jpg", image.read_bytes()), ("txt", caption.encode())):
                member = tarfile.TarInfo(f"{number:06d}.{suffix}")
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))
    tokens = _write_tokenizer([caption for _, caption in rows], folder)
    vision = {"image_size": PRESET.image_size, "patch_size": PRESET.patch_size}
    vision |= {"width": PRESET.image_width, "layers": PRESET.image_depth}
    text = {"width": PRESET.text_width, "layers": PRESET.text_depth, "heads": PRESET.text_width // 64}
    text |= {"context_length": PRESET.max_tokens, "vocab_size": tokens, "hf_tokenizer_name": str(folder)}
    text |= {"variable_text": True, "pad_id": 0, "pool_type": "eos", "eos_id": 2}
    config = {"embed_dim": PRESET.embed_width, "custom_text": True, "vision_cfg": vision, "text_cfg": text}
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))


def peer_flags(folder: Path, run: Path, steps: int, batch: int, device: str, seed: int) -> list[object]:
    """For `open_clip_train.main`, but for those that are tuned."""
    flags = ["--model", f"local-dir:{folder}", "--train-data", folder / "pairs.tar", "--dataset-type", "webdataset"]
    flags += ["--dataset-resampled", "--train-num-samples", steps * batch, "--epochs", 1, "--batch-size", batch]
    flags += ["--warmup", max(1, steps // 10), "--workers", 1, "--seed", seed, "--device", device]
    return [*flags, "--precision", "fp32", "--logs", run.parent, "--name", run.name]


class PeerModel:
    def __init__(self, folder: Path, run: Path, device: str) -> None:
        import open_clip

        self._device = device
        self._tokenize = open_clip.get_tokenizer(f"local-dir:{folder}")
        self._model, _, self._preprocess = open_clip.create_model_and_transforms(f"local-dir:{folder}", device=device)
        open_clip.load_checkpoint(self._model.eval(), str(run / "checkpoints" / "epoch_1.pt"))

    def mean_recall(self, table: Path) -> float:
        return score_matching(self, read_dataset(table, DataOptions()), []).values["mean_recall"]

    @torch.no_grad()
    def embed_images(self, images: Iterable[ImageLike]) -> np.ndarray:
        pixels = torch.stack([self._preprocess(open_image(image)) for image in images])
        return self._model.encode_image(pixels.to(self._device), normalize=True).cpu().numpy()

    @torch.no_grad()
    def embed_texts(self, texts: Iterable[str]) -> np.ndarray:
        return self._model.encode_text(self._tokenize(list(texts)).to(self._device), normalize=True).cpu().numpy()


def _write_tokenizer(captions: list[str], folder: Path) -> int:
    """Its own has 49,408 tokens, most of which would only slow the optimiser down."""
    bpe = Tokenizer(models.BPE(unk_token=_SPECIAL[3]))
    bpe.normalizer = normalizers.Lowercase()
    bpe.pre_tokenizer = pre_tokenizers.Whitespace()
    bpe.train_from_iterator(
        captions, trainers.BpeTrainer(min_frequency=2, special_tokens=_SPECIAL, show_progress=False)
    )
    bpe.post_processor = processors.TemplateProcessing(
        "<start> $A <end>", special_tokens=[("<start>", 1), ("<end>", 2)]
    )
    names = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), _SPECIAL, strict=True))
    PreTrainedTokenizerFast(tokenizer_object=bpe, **names).save_pretrained(folder)
    return bpe.get_vocab_size()
