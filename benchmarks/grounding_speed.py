"""A grounding step beside the plain one: three passes, live vision, and a trainable embedding table.

Both have the same pairs, losses and heads, with clipping and fused AdamW, and take turns. Neither joins rows. Then each
runs in a process of its own, for its memory: in the steps, and at the peak, which may come while loading.
Prints Markdown.
"""

import argparse
import json
from functools import cached_property
from pathlib import Path

import psutil
import torch
import transformers
from measuring import python
from racing import race
from torch import nn
from torch.nn import functional as F

from diptych.allocator import keep_freed_memory
from diptych.commands.torch_models import MODELS
from diptych.data.media.images import open_image
from diptych.data.reading import read_dataset
from diptych.data.sampling.order import WeightedRows
from diptych.data.text.tidying import tidy
from diptych.engine.optimizer import Optimizer
from diptych.engine.task import Phase
from diptych.methods.ground.base_models import BaseModels, choose_defaults
from diptych.methods.ground.config import TEXT_LM, GroundOptions
from diptych.methods.ground.losses import generation_losses
from diptych.methods.ground.network import GroundNetwork
from diptych.methods.ground.sequences import Script
from diptych.methods.ground.task import GroundTask
from diptych.models.config import SIGLIP
from diptych.models.hub import locate
from diptych.models.runtime import Runtime, choose_runtime
from diptych.training.loading import LoadSettings

IMG_TOKENS, VISUAL_TOKENS, TARGET_TOKENS, RETRIEVAL_WIDTH = 8, 4, 8, 256
TARGET = "sentence-transformers/all-MiniLM-L6-v2"


class Contest:
    def __init__(self, table: Path, batch_size: int, runtime: Runtime) -> None:
        self.runtime = runtime
        self.options = GroundOptions(
            target_encoder=TARGET,
            generation_head="linear",
            visual_tokens=VISUAL_TOKENS,
            join_chance=0,
            lm=TEXT_LM,
            extra_negatives=0,
            batch_size=batch_size,
            steps=10**6,
        )
        self.pairs = read_dataset(table, self.options, most_rows=2 * batch_size)

    @cached_property
    def ours(self) -> Optimizer:
        start = BaseModels.load(
            self.options, None, self.runtime, lambda name: MODELS.frozen_encoder(name, LoadSettings(self.runtime))
        )
        config = start.shape(self.options, self.pairs)[0]
        options = choose_defaults(self.options, config, start.lm, len(self.pairs.samples))
        embeddings = torch.from_numpy(start.encoder.embed_images(self.pairs.images))
        task = GroundTask(
            GroundNetwork(config), Script(config, start.lm), start.target, [self.pairs], embeddings, options
        )
        start.encoder.release()  # as in a run
        return Optimizer(task, options, self.runtime)

    @cached_property
    def plain(self) -> "Plain":
        return Plain(self.runtime)

    def train(self, is_ours: bool, runtime: Runtime, turn: int) -> int:
        if is_ours:
            return self.ours.step(self.ours.task.batch(turn, Phase("main", 0, 1, 0)), 1e-3).samples
        order = WeightedRows([len(self.pairs.samples)], [], self.options.batch_size, 0)
        rows = [self.pairs.samples[row] for row in order.rows_at(turn)]
        self.plain.step([open_image(row.image) for row in rows], [tidy(row.caption) for row in rows])
        return len(rows)


class Plain:
    """Vision runs once, texts are padded to the batch's longest, and the targets are computed beforehand."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, device = runtime, runtime.device
        self.lm = transformers.AutoModelForCausalLM.from_pretrained(locate(TEXT_LM), dtype=runtime.dtype)
        self.tokenizer, size = transformers.AutoTokenizer.from_pretrained(locate(TEXT_LM)), self.lm.config.vocab_size
        self.lm.resize_token_embeddings(size + IMG_TOKENS, mean_resizing=False)
        self.lm.to(device).requires_grad_(False)
        self.table, self.img = self.lm.get_input_embeddings().requires_grad_(), list(range(size, size + IMG_TOKENS))
        self.vision = transformers.SiglipVisionModel.from_pretrained(locate(SIGLIP), dtype=runtime.dtype).to(device)
        self.processor = transformers.SiglipImageProcessorPil.from_pretrained(locate(SIGLIP))
        seen, width = self.vision.config.hidden_size, self.lm.config.hidden_size
        sizes = (seen, VISUAL_TOKENS * width), (seen, RETRIEVAL_WIDTH), (width, RETRIEVAL_WIDTH), (width, 384)
        self.heads, self.scale = (
            nn.ModuleList(nn.Linear(*one) for one in sizes).to(device),
            nn.Parameter(torch.ones(1, device=device)),
        )
        self.optimizer = torch.optim.AdamW([*self.heads.parameters(), self.scale, self.table.weight], fused=True)

    def step(self, images: list, captions: list[str]) -> None:
        device, count, (prefix, picture_head, query_head, target_head) = self.runtime.device, len(captions), self.heads
        rows = [
            torch.tensor([self.tokenizer.bos_token_id, *ids, *self.img]) for ids in self.tokenizer(captions).input_ids
        ]
        ids = nn.utils.rnn.pad_sequence(rows, True, -100).to(device)
        blocks = torch.tensor(list(map(len, rows)))[:, None] + torch.arange(-IMG_TOKENS, 0)
        labels = ids.where(ids <= self.img[0], -100)
        with self.runtime.autocast():
            with torch.no_grad():
                seen = self.vision(self.processor(images, return_tensors="pt").pixel_values.to(device)).pooler_output
            inputs = torch.cat([prefix(seen).view(count, VISUAL_TOKENS, -1), self.table(ids.clamp(min=0))], dim=1)
            self.lm(
                inputs_embeds=inputs, labels=F.pad(labels, (VISUAL_TOKENS, 0), value=-100), use_cache=False
            ).loss.backward()
            for head in (query_head, target_head):
                out = self.lm(ids.clamp(min=0), labels=labels, output_hidden_states=True, use_cache=False)
                states = out.hidden_states[-1][torch.arange(count)[:, None], blocks]
                if head is query_head:
                    logits = self.scale.exp() * F.normalize(picture_head(seen)) @ F.normalize(head(states[:, 0])).T
                    loss = (
                        sum(F.cross_entropy(one, torch.arange(count, device=device)) for one in (logits, logits.T)) / 2
                    )
                else:
                    loss = generation_losses(head(states), torch.zeros(count, TARGET_TOKENS, 384, device=device)).mean()
                (out.loss / 2 + loss).backward()  # at once, which frees this pass's activations
                del out, states, loss
        self.table.weight.grad[: self.img[0]] = 0
        nn.utils.clip_grad_norm_(self.optimizer.param_groups[0]["params"], 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()


def _held(runtime: Runtime) -> int:
    """Both allocators keep what a step has freed, so this is the most that one needed."""
    return torch.cuda.memory_reserved() if runtime.device.type == "cuda" else psutil.Process().memory_info().rss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a table of images and captions")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--alone", choices=["ours", "plain"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    keep_freed_memory()
    contest = Contest(arguments.table, arguments.batch_size, runtime := choose_runtime())
    if arguments.alone:
        for turn in range(2):
            contest.train(arguments.alone == "ours", runtime, turn)
        print(json.dumps({"In the steps": _held(runtime) / 1e9, "At the peak": runtime.peak_memory() / 1e9}))
        return
    same = __file__, arguments.table, "--batch-size", arguments.batch_size, "--alone"
    ours, plain = (python(*same, side) for side in ("ours", "plain"))
    print("||Diptych|Plain|Ratio|\n|-|-|-|-|")
    for when in ("In the steps", "At the peak"):
        print(f"|{when}, GB|{ours[when]:.2f}|{plain[when]:.2f}|{ours[when] / plain[when]:.0%}|", flush=True)
    print(f"|Pairs a second|{race(contest.train, [runtime], arguments.rounds)}|")


if __name__ == "__main__":
    main()
