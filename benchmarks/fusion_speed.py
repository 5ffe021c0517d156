"""A fusion training step beside Transformers' BERT of the same size on padded batches.

Both get the same questions and random regions, with dropout, clipping and fused AdamW, and take turns. Prints Markdown.
"""

import argparse
import csv
import random
from pathlib import Path

import numpy as np
import torch
import transformers
from racing import race
from torch import nn
from torch.nn import functional as F

from diptych.allocator import keep_freed_memory
from diptych.data.questions.region_stores import Regions
from diptych.methods.fusion.config import DEFAULT_BERT
from diptych.methods.fusion.folder import network_with
from diptych.methods.fusion.network import random_weights
from diptych.methods.fusion.pooling import grid_boxes
from diptych.methods.fusion.sequences import Sequence, pack
from diptych.methods.fusion.shape import TEXT, FusionConfig, RegionConfig, WordConfig
from diptych.methods.fusion.vocabulary import Vocabulary
from diptych.models.importers.bert import import_bert
from diptych.models.importers.source import Source
from diptych.models.runtime import Runtime, choose_runtime

WIDTH, ANSWERS, DROPOUT = 768, 700, 0.1


class Contest:
    def __init__(self, texts: list[str], name: str, batch_size: int, device: torch.device) -> None:
        source, self.batch_size, self.device = Source.open(name), batch_size, device
        bert, boxes = import_bert(source, "--bert"), grid_boxes(3)
        size, width = bert.weights["words"].shape
        words = WordConfig(
            rules=bert.tokenizer.rules, size=size, mask_id=0, first_reference=size, positions=512, norm_eps=1e-12
        )
        config = FusionConfig(
            task="vqa",
            transformer=bert.shape,
            words=words,
            regions=RegionConfig(source="stored", width=WIDTH),
            heads=("answer",),
            pooling="words",
            answers=tuple(map(str, range(ANSWERS))),
        )
        vocabulary, draws = Vocabulary(bert.tokenizer, words), np.random.default_rng(0)
        self.rows = [
            Sequence(
                vocabulary.joined([(tuple(ids), TEXT)]),
                Regions(draws.standard_normal((len(boxes), WIDTH), np.float32), boxes),
            )
            for ids in bert.tokenizer.pieces(texts)
        ]
        self.ours = network_with(config, random_weights(config)).to(device).train()
        self.ours.set_dropout(DROPOUT)
        self.theirs = nn.ModuleDict(
            {
                "bert": transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(source.folder)),
                "features": nn.Sequential(nn.Linear(WIDTH, width), nn.LayerNorm(width)),
                "geometry": nn.Sequential(nn.Linear(4, width), nn.LayerNorm(width)),
                "head": nn.Sequential(
                    nn.Linear(width, 2 * width), nn.GELU(), nn.LayerNorm(2 * width), nn.Linear(2 * width, ANSWERS)
                ),
            }
        ).to(device)
        for table in (self.ours.words, self.theirs.bert.embeddings.word_embeddings.weight):
            table.requires_grad_(device.type != "cpu")  # as by default
        self.optimizers = [
            torch.optim.AdamW(model.parameters(), 1e-4, fused=True) for model in (self.ours, self.theirs)
        ]

    def train(self, is_ours: bool, runtime: Runtime, turn: int, steps: int = 8) -> int:
        optimizer, draws = self.optimizers[not is_ours], random.Random(turn)
        for _ in range(steps):
            rows = draws.sample(self.rows, self.batch_size)
            with runtime.autocast():
                logits = self.ours.head("answer", self.ours(pack(rows), True)) if is_ours else self._berts_logits(rows)
            F.cross_entropy(logits.float(), torch.arange(len(rows), device=self.device) % ANSWERS).backward()
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return steps * self.batch_size

    def _berts_logits(self, rows: list[Sequence]) -> torch.Tensor:
        """Padded to the batch's longest."""
        model = self.theirs
        ids = nn.utils.rnn.pad_sequence([torch.from_numpy(row.words.ids) for row in rows], True, -1).to(self.device)
        features, boxes = (
            torch.from_numpy(np.stack([getattr(row.regions, part) for row in rows])).to(self.device)
            for part in ("features", "boxes")
        )
        regions = model.features(features) + model.geometry(boxes)
        tokens = torch.cat([model.bert.embeddings.word_embeddings(ids.clamp(min=0)), regions], dim=1)
        real = F.pad(ids >= 0, (0, regions.shape[1]), value=True)
        return model.head(model.bert(inputs_embeds=tokens, attention_mask=real).pooler_output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a CSV with a question column")
    parser.add_argument("--bert", default=DEFAULT_BERT)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    keep_freed_memory()
    with arguments.table.open(encoding="utf-8", newline="") as file:
        texts = [row["question"] for row in csv.DictReader(file)]
    runtimes = list(dict.fromkeys([choose_runtime(), choose_runtime(precision="fp32")]))
    contest = Contest(texts, arguments.bert, arguments.batch_size, runtimes[0].device)
    print("|Rows a second|Diptych|Transformers|Ratio|\n|-|-|-|-|")
    print(f"|Training|{race(contest.train, runtimes, arguments.rounds)}|")


if __name__ == "__main__":
    main()
