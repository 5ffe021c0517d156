"""Data and models that need no download."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw

from diptych.data.text.tokenizer import train_tokenizer
from diptych.engine.randomness import seeded
from diptych.models.quieting import quietly

_COLOURS = ("red", "green", "blue", "yellow", "black", "purple")
_SHAPES = {"disc": "ellipse", "box": "rectangle"}
_ENDINGS = ("", " on noise", " in front of a noisy background")  # so that the texts differ in length
_SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
_IDEFICS_TOKENS = ("<fake_token_around_image>", "<global-img>", "<end_of_utterance>")
CHAT_TEMPLATE = (
    "<start>{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<stop>{{ '\\n' }}{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)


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
    config = transformers.LlamaConfig(**_SHAPE, vocab_size=tokenizer.size, bos_token_id=bos_id, eos_token_id=eos_id)
    with quietly(transformers), seeded(torch.device("cpu"), 0, "language model"):
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special_tokens).save_pretrained(folder)


def write_vlm(folder: Path, texts: Sequence[str]) -> None:
    """An Idefics3, as SmolVLM is, of two narrow layers with random weights. A tile has four tokens."""
    import transformers

    tokenizer = chat_tokenizer(texts, _IDEFICS_TOKENS)
    tiles = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil(**tiles), tokenizer, image_seq_len=4, chat_template=CHAT_TEMPLATE
    )
    config = transformers.Idefics3Config(
        text_config=_SHAPE | {"model_type": "llama", "vocab_size": len(tokenizer), "pad_token_id": 0},
        vision_config=_SHAPE | {"image_size": 32, "patch_size": 8},
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    with quietly(transformers), seeded(torch.device("cpu"), 0, "vision-language model"):
        transformers.Idefics3ForConditionalGeneration(config).save_pretrained(folder)
        processor.save_pretrained(folder)


def chat_tokenizer(texts: Sequence[str], special: Sequence[str]) -> Any:
    """Byte pairs, with the tokens of `CHAT_TEMPLATE`."""
    import tokenizers
    import transformers

    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=420,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<pad>", "<start>", "<stop>", "<image>", *special],
        show_progress=False,
    )
    backend.train_from_iterator([f"user: {text}\nassistant: {text}" for text in texts], trainer)
    names = {"pad_token": "<pad>", "bos_token": "<start>", "eos_token": "<stop>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names)


def _write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
