"""The caption decoder beside Transformers' BERT decoder of the same size: training steps, and beam search.

Both get the same captions and random features, and take turns. Each is run in every precision that the machine has, and
its best counts. Prints Markdown.
"""

import argparse
import csv
import random
from contextlib import nullcontext
from pathlib import Path

import torch
import transformers
from racing import race
from torch.nn import functional as F

from diptych.allocator import keep_freed_memory
from diptych.data.text.tidying import tidy
from diptych.methods.caption.decoder import CachedSteps, random_weights
from diptych.methods.caption.folder import decoder_with
from diptych.methods.caption.shape import PRESETS, CaptionerConfig, SpaceConfig, preset_shape
from diptych.methods.caption.vocabulary import train_vocabulary
from diptych.models.decoding import Rules, beam_search
from diptych.models.runtime import Runtime, choose_runtime

WIDTH, BEAMS, LENGTH, NO_REPEAT, IMAGES = 768, 3, 14, 4, 128


class Contest:
    def __init__(self, texts: list[str], preset: str, batch_size: int, dropout: float, device: torch.device) -> None:
        tokenizer = train_vocabulary(texts, 4000, 96)
        self.texts, self.batch_size, self.device = tokenizer.pieces(texts), batch_size, device
        shape = preset_shape(preset, None).model_copy(update={"causal": True, "cross_attention": True})
        config = CaptionerConfig(
            languages=("en",),
            transformer=shape,
            rules=tokenizer.rules,
            vocab_size=tokenizer.size + 1,
            max_tokens=96,
            longest_text=96,
            space=SpaceConfig(width=WIDTH, gap="none"),
        )
        self.end, weights = config.boundary, random_weights(config)
        self.ours = decoder_with(config, weights | {"used_tokens": weights["used_tokens"] + 1}).to(device)
        self.ours.set_dropout(dropout)
        theirs = transformers.BertConfig(
            vocab_size=config.vocab_size,
            hidden_size=shape.width,
            num_hidden_layers=len(shape.layers),
            num_attention_heads=shape.layers[0].heads,
            intermediate_size=shape.layers[0].mlp_width,
            max_position_embeddings=97,
            hidden_dropout_prob=dropout,
            attention_probs_dropout_prob=dropout,
            is_decoder=True,
            add_cross_attention=True,
        )
        self.bert = transformers.BertLMHeadModel(theirs).to(device)
        self.projector = torch.nn.Sequential(torch.nn.Linear(WIDTH, shape.width), torch.nn.LayerNorm(shape.width)).to(
            device
        )
        self.optimizers = [
            torch.optim.AdamW(parameters, 1e-4, fused=True)
            for parameters in (list(self.ours.parameters()), [*self.bert.parameters(), *self.projector.parameters()])
        ]

    def train(self, is_ours: bool, runtime: Runtime, turn: int, steps: int = 8) -> int:
        optimizer, draws = self.optimizers[not is_ours], random.Random(turn)
        for _ in range(steps):
            rows = [torch.tensor(row[:96]) for row in draws.sample(self.texts, self.batch_size)]
            ids, lengths = torch.nn.utils.rnn.pad_sequence(rows, True), torch.tensor(list(map(len, rows)))
            features = torch.randn(len(rows), 1, WIDTH, device=self.device)
            with runtime.autocast():
                if is_ours:
                    loss = self.ours.train()(features, ids, lengths, 0 * lengths, 0.1)[0].mean()
                else:
                    loss = self._berts_loss(features, ids.to(self.device), lengths.to(self.device))
            loss.backward()
            torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return steps * self.batch_size

    @torch.no_grad()
    def search(self, is_ours: bool, runtime: Runtime, turn: int) -> int:
        """Every caption has the same length, so that both do the same work."""
        features = torch.randn(IMAGES, 1, WIDTH, device=self.device)
        with nullcontext() if is_ours and features.is_cpu else runtime.autocast():  # as `Captioner` does
            if is_ours:
                steps = CachedSteps(self.ours.eval(), features, 0, (), BEAMS * LENGTH)
                beam_search(steps, Rules(self.end, LENGTH, LENGTH, NO_REPEAT), BEAMS, 1.0)
            else:
                self.bert.eval().generate(
                    torch.full((IMAGES, 1), self.end, device=self.device),
                    encoder_hidden_states=self.projector(features),
                    cache=transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache()),
                    num_beams=BEAMS,
                    min_new_tokens=LENGTH,
                    max_new_tokens=LENGTH + 1,
                    no_repeat_ngram_size=NO_REPEAT,
                    eos_token_id=self.end,
                    pad_token_id=0,
                )
        return IMAGES

    def _berts_loss(self, features: torch.Tensor, ids: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        """Padded to the batch's longest, with no mask, which a causal model does not need."""
        places = torch.arange(ids.shape[1] + 1, device=self.device)
        targets = F.pad(ids, (0, 1)).where(places < lengths[:, None], self.end).where(places <= lengths[:, None], -100)
        inputs, memory = F.pad(ids, (1, 0), value=self.end), self.projector(features)
        logits = self.bert.train()(inputs, encoder_hidden_states=memory, use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), label_smoothing=0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a CSV with a caption column")
    parser.add_argument("--arch", choices=PRESETS, default="small")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    keep_freed_memory()
    with arguments.table.open(encoding="utf-8", newline="") as file:
        texts = [tidy(row["caption"]) for row in csv.DictReader(file)]
    runtimes = list(dict.fromkeys([choose_runtime(), choose_runtime(precision="fp32")]))
    contest = Contest(texts, arguments.arch, arguments.batch_size, arguments.dropout, runtimes[0].device)
    print("|Captions a second|Diptych|Transformers|Ratio|\n|-|-|-|-|")
    print(f"|Training|{race(contest.train, runtimes, arguments.rounds)}|")
    print(f"|Beam search|{race(contest.search, runtimes, arguments.rounds)}|")


if __name__ == "__main__":
    main()
