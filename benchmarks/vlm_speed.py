"""Tuning and answering with a vision-language model, in turns with Transformers and PEFT. Prints Markdown.

TABLE has image, question and answer. Both sides read one tile, in the same precision. Each turn takes images that are
new to the feature cache.
"""

import argparse
import csv
import os
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from unittest import mock

import peft
import torch
import transformers
from measuring import ratio_of
from PIL import Image

import diptych
from diptych.allocator import keep_freed_memory
from diptych.engine.optimizer import Optimizer
from diptych.methods.vlm.data import reply_of
from diptych.methods.vlm.task import VlmTask
from diptych.models.runtime import choose_runtime
from diptych.shared.vlm.adapter import Adapter
from diptych.shared.vlm.config import DEFAULT_VLM
from diptych.shared.vlm.image_tokens import ImageEncoder
from diptych.shared.vlm.inference import BE_BRIEF

QUESTIONS = 5
LR = 7e-4


class Peer:
    def __init__(self, name: str, precision: str) -> None:
        self.runtime = choose_runtime(None, precision)
        self.processor = transformers.AutoProcessor.from_pretrained(name)
        model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=self.runtime.dtype)
        self.model = model.to(self.runtime.device).eval()

    def inputs(self, images: list[Image.Image], texts: list[str], endings: list[str]) -> transformers.BatchFeature:
        chats = [[{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}] for text in texts]
        prompts = self.processor.apply_chat_template(chats, add_generation_prompt=True)
        return self.processor(
            text=[prompt + ending for prompt, ending in zip(prompts, endings, strict=True)],
            images=[[image] for image in images],
            do_image_splitting=False,
            size={"longest_edge": 1024},
            padding=True,
            padding_side="left",
            return_tensors="pt",
        ).to(self.runtime.device)

    def answer(self, path: Path, text: str) -> str:
        inputs = self.inputs([Image.open(path).convert("RGB")], [text], [""])
        written = self.model.generate(**inputs, max_new_tokens=256, do_sample=False)
        return self.processor.decode(written[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()

    def adapt(self, adapter: str) -> None:
        self.model = peft.PeftModel.from_pretrained(self.model, adapter, is_trainable=True).train()
        self.trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.adamw = torch.optim.AdamW(self.trained, LR, (0.9, 0.98), 1e-6, 0.01, fused=True)

    def step(self, paths: list[str], texts: list[str], replies: list[str]) -> float:
        """With logits at the rows' ends alone, which is the least that Transformers can compute."""
        endings = [f" {reply}<end_of_utterance>" for reply in replies]
        inputs = self.inputs([Image.open(path).convert("RGB") for path in paths], texts, endings)
        lengths = torch.tensor([len(ids) for ids in self.processor.tokenizer(endings)["input_ids"]])
        longest = int(lengths.max())
        is_reply = (torch.arange(longest) >= longest - lengths[:, None]).to(self.runtime.device)
        with self.runtime.autocast():
            logits = self.model(**inputs, logits_to_keep=longest + 1, use_cache=False).logits[:, :-1]
        loss = torch.nn.functional.cross_entropy(logits[is_reply].float(), inputs["input_ids"][:, -longest:][is_reply])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.adamw.step()
        self.adamw.zero_grad()
        return loss.item()


def timed(call, *arguments):
    began = time.perf_counter()
    result = call(*arguments)
    return result, time.perf_counter() - began


def untrained_task(table: Path, precision: str) -> VlmTask:
    """As a run has it, but with no image in the cache yet."""
    stopping = mock.patch("diptych.training.trainer.with_length", side_effect=SystemExit)
    options = {"tiles": 1, "holdout": 0, "batch_size": 8, "precision": precision, "max_encoded": 100}
    with mock.patch.object(ImageEncoder, "fill"), stopping as stop, suppress(SystemExit):
        diptych.train_vlm(table, out=tempfile.mkdtemp(), **options)
    return stop.call_args.args[0].task


def race_training(table: Path, precision: str, rounds: int) -> None:
    task = untrained_task(table, precision)
    optimizer = Optimizer(task, task.options, task.runtime)
    peer = Peer(DEFAULT_VLM, precision)
    with tempfile.TemporaryDirectory() as adapter:
        Adapter.of(task.model.backbone, False).write(Path(adapter), None, None)
        peer.adapt(adapter)
    ours, theirs, gaps, counts = [], [], [], []
    for step in range(1, rounds + 1):
        rows = [row for bundle in task.order.bundles_at(step) for row in bundle]
        result, seconds = timed(lambda step: optimizer.step(task.batch(step, None), LR), step)
        texts = [f"{BE_BRIEF}\n{row.caption}" for row in rows]
        loss, peer_seconds = timed(peer.step, [row.image.name for row in rows], texts, list(map(reply_of, rows)))
        ours.append(len(rows) / seconds)
        theirs.append(len(rows) / peer_seconds)
        gaps.append(abs(result.values["loss"] - loss))
        counts.append(len(rows))
    agreement = f"losses within {max(gaps):.4f}; {statistics.mean(counts):.1f} rows an image"
    print_row("Training rows", ours, theirs, agreement)


def race_answers(table: Path, precision: str, rounds: int) -> None:
    questions = defaultdict(list)
    with table.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            questions[table.parent / row["image"]].append(f"{row['question']}\n{BE_BRIEF}")
    asked = [(path, texts[:QUESTIONS]) for path, texts in questions.items() if len(texts) >= QUESTIONS]
    model, peer = diptych.load(DEFAULT_VLM, precision=precision, tiles=1), Peer(DEFAULT_VLM, precision)
    ours, theirs, equal = [], [], 0
    for path, texts in asked[-rounds:]:
        answers, seconds = timed(model.answers, [path] * QUESTIONS, texts)
        expected, peer_seconds = timed(lambda path, texts: [peer.answer(path, text) for text in texts], path, texts)
        ours.append(QUESTIONS / seconds)
        theirs.append(QUESTIONS / peer_seconds)
        equal += sum(answer == other for (answer, _), other in zip(answers, expected, strict=True))
    print_row(f"Answers, {QUESTIONS} about an image", ours, theirs, f"{equal} of {QUESTIONS * rounds} answers equal")


def print_row(job: str, ours: list[float], theirs: list[float], agreement: str) -> None:
    speeds = f"{statistics.median(ours):.2f}|{statistics.median(theirs):.2f}"
    print(f"|{job}|{speeds}|{ratio_of(ours, theirs)}|{agreement}|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    keep_freed_memory()
    print("|A second|Diptych|Transformers|Ratio|Agreement|\n|-|-|-|-|-|")
    for race in (race_answers, race_training):
        with tempfile.TemporaryDirectory() as os.environ["DIPTYCH_CACHE"]:
            race(arguments.table, arguments.precision, arguments.rounds)
