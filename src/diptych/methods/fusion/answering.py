"""Answers, labels and choices for many rows."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from diptych.evaluation.answers import Prediction
from diptych.methods.fusion.dataset import FusionDataset
from diptych.methods.fusion.network import FusionNetwork
from diptych.methods.fusion.predicting import divided, head_outputs, pair_scores
from diptych.methods.fusion.vocabulary import Example
from diptych.models.runtime import Runtime

_MOST_CHANCES_KEPT = 100  # for each row


def predict(
    network: FusionNetwork, runtime: Runtime, dataset: FusionDataset, top: int = 1, every_rationale: bool = False
) -> list[Prediction]:
    """Rationales are scored after the true choice, or with `every_rationale` after each."""
    if network.config.task == "choice":
        return _choose(network, runtime, dataset, top, every_rationale)
    if network.config.task in ("vqa", "classify"):
        return _answer(network, runtime, dataset, top)
    rows = np.arange(len(dataset))
    chances = torch.from_numpy(pair_scores(network, runtime, dataset, rows, rows)).sigmoid().tolist()
    return [Prediction(_best(["match", "no match"], [chance, 1 - chance], top)) for chance in chances]


def _answer(network: FusionNetwork, runtime: Runtime, dataset: FusionDataset, top: int) -> list[Prediction]:
    config = network.config
    keeps_all = config.task == "classify" and len(config.answers) <= _MOST_CHANCES_KEPT
    kept = len(config.answers) if keeps_all else min(top, len(config.answers))

    def compute(block: range) -> Tensor:
        sequences = list(map(dataset.plain, dataset.examples[block.start : block.stop], dataset.regions(block)))
        logits = head_outputs(network, runtime, "answer" if config.task == "vqa" else "label", sequences)
        chances = logits.sigmoid() if config.answer_loss == "sigmoid" else logits.softmax(1)
        places = logits.topk(kept, dim=1).indices
        return torch.cat([chances.gather(1, places), places], dim=1)

    chances, places = np.split(divided(len(dataset), 2 * kept, "rows", compute), 2, axis=1)
    in_order = np.take_along_axis(chances, places.argsort(1), 1) if keeps_all else chances[:, :0]
    predictions = []
    for row_chances, row_places, every in zip(chances, places, in_order, strict=True):
        best = zip(row_places[:top], row_chances[:top], strict=True)
        predictions.append(Prediction([(config.answers[int(place)], float(chance)) for place, chance in best], every))
    return predictions


def _choose(
    network: FusionNetwork, runtime: Runtime, dataset: FusionDataset, top: int, every_rationale: bool
) -> list[Prediction]:
    tried = list(map(partial(_alternatives, every_rationale=every_rationale), dataset.examples))
    most = max(map(len, tried))

    def compute(block: range) -> Tensor:
        rows = zip(block, dataset.regions(block), strict=True)
        sequences = [
            sequence
            for row, regions in rows
            for sequence in dataset.alternatives(dataset.examples[row], regions, tried[row])
        ]
        odds = torch.zeros(len(block), most)
        is_real = torch.arange(most) < torch.tensor([len(tried[row]) for row in block])[:, None]
        odds[is_real] = head_outputs(network, runtime, "choice", sequences).diff(dim=1)[:, 0]
        return odds

    all_odds = torch.from_numpy(divided(len(dataset), most, "rows", compute))
    predictions = []
    for example, picks, odds in zip(dataset.examples, tried, all_odds, strict=True):
        count = len(example.choices)
        reasons = len(example.rationales)
        chances = odds[:count].softmax(0).numpy()
        rationales = {
            picks[at][0]: odds[at : at + reasons].softmax(0).numpy() for at in range(count, len(picks), reasons or 1)
        }
        texts = list(map(dataset.vocabulary.shown, example.sample.details.choices))
        predictions.append(Prediction(_best(texts, chances.tolist(), top), chances, rationales))
    return predictions


def _alternatives(example: Example, every_rationale: bool) -> list[tuple[int, int | None]]:
    if not every_rationale:
        return example.alternatives()
    choices = range(len(example.choices))
    return [
        *((choice, None) for choice in choices),
        *((choice, reason) for choice in choices for reason in range(len(example.rationales))),
    ]


def _best(names: list[str], chances: list[float], top: int) -> list[tuple[str, float]]:
    return sorted(zip(names, chances, strict=True), key=lambda entry: -entry[1])[:top]
