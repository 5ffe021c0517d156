"""Fine-tuning SigLIP with sentence-transformers' trainer. The defaults are those of its training guide."""

import argparse
import csv
import json
from pathlib import Path

import datasets
import sentence_transformers as st
import torch
import transformers
from measuring import best_attention
from PIL import Image
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from diptych.data.text.templates import SHORT
from diptych.models.config import SIGLIP

SCORE_EVERY = 8  # steps


class Scoring(transformers.TrainerCallback):
    """Top-1, with Diptych's templates."""

    def __init__(self, model: st.SentenceTransformer, table: Path, in_bf16: bool) -> None:
        self.model, self.in_bf16, (paths, labels) = model, in_bf16, read(table, "label")
        self.images, self.names = [Image.open(path).convert("RGB") for path in paths], sorted(set(labels))
        self.truth = torch.tensor(list(map(self.names.index, labels)))

    def on_step_end(self, args: object, state: transformers.TrainerState, control: object, **_: object) -> None:
        if state.global_step % SCORE_EVERY:
            return
        print(json.dumps({"kind": "scoring"}))
        classes = sum(self._embeddings([one.format(name) for name in self.names]) for one in SHORT)
        found = (self._embeddings(self.images) @ torch.nn.functional.normalize(classes).T).argmax(1)
        top1 = 100 * (found == self.truth).float().mean().item()
        print(json.dumps({"kind": "val", "step": state.global_step, "top1": top1}))
        self.model.train()

    def _embeddings(self, items: list[object]) -> torch.Tensor:
        with torch.autocast(self.model.device.type, torch.bfloat16, self.in_bf16):
            return (
                self.model.encode(items, batch_size=8, convert_to_tensor=True, normalize_embeddings=True).float().cpu()
            )


def read(table: Path, column: str) -> tuple[list[str], list[str]]:
    with table.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [str(table.parent / row["image"]) for row in rows], [row[column] for row in rows]


def lock_below(model: transformers.SiglipModel, layers: int) -> None:
    for tower in (model.vision_model, model.text_model):
        tower.embeddings.requires_grad_(False)
        tower.encoder.layers[:-layers].requires_grad_(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--out", required=True)
    parser.add_argument("--val", type=Path, help="a table of labels")
    parser.add_argument("--layers", type=int, help="train only the top ones, with Diptych's loss and schedule")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--precision", default="bf16")
    arguments = parser.parse_args()
    on_cpu, in_bf16 = not torch.cuda.is_available(), arguments.precision == "bf16"
    model = st.SentenceTransformer(
        SIGLIP,
        model_kwargs={"attn_implementation": best_attention("cpu" if on_cpu else "cuda", arguments.precision)},
    )
    model[0].processing_kwargs = {"text": {"padding": "max_length", "max_length": 64}}  # as SigLIP was trained
    loss = MultipleNegativesRankingLoss(model)
    if arguments.layers:
        lock_below(model[0].auto_model, arguments.layers)
        both_ways = {"directions": ("query_to_doc", "doc_to_query"), "partition_mode": "per_direction"}
        loss = MultipleNegativesRankingLoss(model, scale=50, **both_ways)
    images, captions = read(arguments.table, "caption")
    settings = st.SentenceTransformerTrainingArguments(
        arguments.out,
        num_train_epochs=arguments.epochs,
        per_device_train_batch_size=arguments.batch_size,
        learning_rate=arguments.lr,
        warmup_steps=0.1,
        lr_scheduler_type="cosine" if arguments.layers else "linear",
        batch_sampler="no_duplicates",
        optim="adamw_torch_fused",
        bf16=in_bf16,
        fp16=arguments.precision == "fp16",
        use_cpu=on_cpu,
        dataloader_num_workers=0 if on_cpu else 8,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = datasets.Dataset.from_dict({"caption": captions, "image": images})
    callbacks = [Scoring(model, arguments.val, in_bf16)] if arguments.val else []
    st.SentenceTransformerTrainer(model, settings, data, loss=loss, callbacks=callbacks).train()
    model[0].auto_model.save_pretrained(arguments.out)
    model[0].processor.save_pretrained(arguments.out)


if __name__ == "__main__":
    main()
