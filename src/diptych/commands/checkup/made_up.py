"""Data and a language model that need no download."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

from diptych.data.text.tokenizer import train_tokenizer
from diptych.engine.randomness import seeded
from diptych.models.quieting import quietly

_COLOURS = ("red", "green", "blue", "yellow", "black", "purple")
_SHAPES = {"disc": "ellipse", "box": "rectangle"}
_ENDINGS = ("", " on noise", " in front of a noisy background")  # so that the texts differ in length


def write_tables(folder: Path, images: int, side: int) -> list[str]:
    """Coloured shapes, as pairs.csv, questions.csv and labels.csv. Returns the captions."""
    random = np.random.default_rng(0)
    pairs = []
    questions = []
    for number in range(images):
        colour = _COLOURS[number % len(_COLOURS)]
        shape = random.choice(list(_SHAPES))
        image = Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((side, side))
        corner = random.integers(side // 2, size=2)
        getattr(ImageDraw.Draw(image), _SHAPES[shape])([*corner, *(corner + side // 2)], fill=colour)
        name = f"{number}.jpg"
        image.save(folder / name)
        pairs.append((name, f"a {colour} {shape}{random.choice(_ENDINGS)}"))
        questions += [(name, "what colour is it", colour), (name, "which shape", shape)]
    _write_table(folder / "pairs.csv", ("image", "caption"), pairs)
    _write_table(folder / "questions.csv", ("image", "question", "answer"), questions)
    _write_table(folder / "labels.csv", ("image", "label"), [(name, colour) for name, _, colour in questions[::2]])
    return [caption for _, caption in pairs]


def write_language_model(folder: Path, texts: Sequence[str]) -> None:
    """A Llama of two narrow layers, with random weights."""
    import tokenizers
    import transformers

    tokenizer = train_tokenizer(texts, 400, 64)
    bos_id = tokenizer.rules.start_ids[0]
    eos_id = tokenizer.rules.end_ids[0]
    backend = tokenizers.Tokenizer.from_str(tokenizer.vocabulary.decode())
    special_tokens = {"bos_token": backend.id_to_token(bos_id), "eos_token": backend.id_to_token(eos_id)}
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**shape, vocab_size=tokenizer.size, bos_token_id=bos_id, eos_token_id=eos_id)
    with quietly(transformers), seeded(torch.device("cpu"), 0, "language model"):
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special_tokens).save_pretrained(folder)


def _write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
