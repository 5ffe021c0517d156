"""Transformers' CLIPModel as ViT-B/32, trained from scratch by a plain loop with that library's best settings."""

import argparse
import csv
import random
from pathlib import Path

import numpy as np
import torch
from measuring import best_attention
from PIL import Image
from transformers import AutoTokenizer, CLIPConfig, CLIPModel

from diptych.models.presets import CLIP_MEAN, CLIP_STD

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_BATCHES_SORTED = 16


class Pairs(torch.utils.data.Dataset):
    """An item is a batch of captions of like length, padded to its longest."""

    def __init__(self, table: Path, tokenizer: str, batch_size: int) -> None:
        with table.open(encoding="utf-8", newline="") as file:
            rows = [(row["image"], row["caption"]) for row in csv.DictReader(file)]
        random.Random(0).shuffle(rows)
        self.tokenizer, self.batches, pool = AutoTokenizer.from_pretrained(tokenizer), [], _BATCHES_SORTED * batch_size
        for start in range(0, len(rows), pool):
            own = sorted(rows[start : start + pool], key=lambda row: len(row[1]))
            self.batches += [own[first : first + batch_size] for first in range(0, len(own), batch_size)]

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, number: int) -> tuple[torch.Tensor, torch.Tensor]:
        paths, captions = zip(*self.batches[number], strict=True)
        ids = self.tokenizer(
            list(captions), padding=True, truncation=True, max_length=77, return_tensors="pt"
        ).input_ids
        return torch.from_numpy(np.stack([self._cropped(path) for path in paths])), ids

    @staticmethod
    def _cropped(path: str) -> np.ndarray:
        image = Image.open(path).convert("RGB")
        side = min(image.size) * random.uniform(0.9, 1) ** 0.5
        left, top = (random.uniform(0, whole - side) for whole in image.size)
        return np.asarray(image.resize((224, 224), Image.Resampling.BICUBIC, (left, top, left + side, top + side)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    for name, kind in {
        "tokenizer": str,
        "batch-size": int,
        "device": str,
        "precision": str,
        "lr": float,
        "epochs": int,
    }.items():
        parser.add_argument(f"--{name}", type=kind, required=True)
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    device, dtype = arguments.device, _DTYPES[arguments.precision]
    pairs = Pairs(arguments.table, arguments.tokenizer, arguments.batch_size)
    text = {"vocab_size": len(pairs.tokenizer), "bos_token_id": 101, "eos_token_id": 102, "pad_token_id": 0}
    attention = best_attention(device, arguments.precision)
    model = CLIPModel(CLIPConfig(text_config=text, attn_implementation=attention)).to(device).train()
    for tower in (model.text_model, model.vision_model) if arguments.compile else ():
        for block in tower.encoder.layers:
            block.compile(dynamic=tower is model.text_model)
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")
    optimizer = torch.optim.AdamW(model.parameters(), arguments.lr, fused=True)
    scaler = torch.amp.GradScaler(device, enabled=dtype == torch.float16)
    mean, std = (255 * torch.tensor(one, device=device) for one in (CLIP_MEAN, CLIP_STD))
    loading = {"num_workers": 1 if device == "cpu" else 8, "pin_memory": device == "cuda", "persistent_workers": True}
    loader = torch.utils.data.DataLoader(pairs, None, shuffle=True, **loading)
    for _ in range(arguments.epochs):
        for batch in loader:
            pixels, ids = (one.to(device, non_blocking=True) for one in batch)
            with torch.autocast(device, dtype, enabled=dtype is not None):
                loss = model(ids, ((pixels - mean) / std).permute(0, 3, 1, 2), return_loss=True).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            print(f"step with loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
