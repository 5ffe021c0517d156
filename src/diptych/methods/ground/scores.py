"""Every score of a grounded model on pairs, and those of a baseline that ignores the images."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from diptych import console
from diptych.data.dataset import Dataset, Sample
from diptych.data.sampling.order import within
from diptych.data.text.corpus import Corpus
from diptych.distributed import current_world
from diptych.engine.randomness import generator
from diptych.evaluation.baseline import CommonestTexts
from diptych.evaluation.captions import score_captions
from diptych.evaluation.distributed import DistributedEmbedder
from diptych.evaluation.matching import score_matching
from diptych.evaluation.scores import Painted, Scores, merged, scores_of, tally_hits
from diptych.losses.gathering import gather_rows
from diptych.methods.ground.config import PaintingOptions
from diptych.methods.ground.losses import generation_losses, label_sums
from diptych.methods.ground.model import Grounded
from diptych.methods.ground.sequences import CAPTION, Ids, Rows
from diptych.methods.ground.targets import TargetEncoder
from diptych.methods.ground.turns import Context
from diptych.metrics.bootstrap import Tally
from diptych.metrics.ranks import Indices
from diptych.models.decoding_options import DecodingOptions

MOST_TARGETS = 1000  # among which an output has to find its own
_TOKENS_AT_ONCE = 1500
_ROWS_COUNTED = 20_000


def score_grounded(model: Grounded, pairs: Dataset, target: TargetEncoder | None, decoding: DecodingOptions) -> Scores:
    """Recall uses every caption. The losses use each image's first. A vision-language model's captions are frozen."""
    parts = [] if model.network.config.is_sighted else _caption_scores(model, pairs, decoding)
    if model.network.config.retrieval is not None:
        parts.append(score_matching(DistributedEmbedder(model), pairs, []))
    if target is not None:
        parts.append(score_targets(model, pairs.first_rows, target))
    return merged(parts)


def score_targets(model: Grounded, firsts: Sequence[Sample], target: TargetEncoder) -> Scores:
    """`firsts` has a row for each image."""
    texts, owners = _distinct_texts(firsts)
    contexts = model.text_contexts(texts[current_world().part(len(texts))])
    conditions = model.through(model.conditions, contexts).view(-1, *model.network.usual_target.shape)
    return _target_scores(gather_rows(conditions), target, texts, owners, len(firsts))


def score_blind(model: Grounded, pairs: Dataset, target: TargetEncoder | None, train: Dataset) -> Scores:
    """The commonest caption and token, the commonest texts first, and the usual target."""
    firsts = pairs.first_rows
    parts = [] if model.network.config.is_sighted else _blind_caption_scores(model, pairs, train)
    if model.network.config.retrieval is not None:
        parts.append(score_matching(CommonestTexts(train.captions), pairs, []))
    if target is not None:
        texts, owners = _distinct_texts(firsts)
        usual = model.network.usual_target.cpu().expand(len(texts), -1, -1)
        parts.append(_target_scores(usual, target, texts, owners, len(firsts)))
    return merged(parts)


def score_painting(
    model: Grounded, rows: Sequence[Sample], contexts: Sequence[Context], options: PaintingOptions
) -> Scores:
    """An image is generated after each context, and the encoder compares it with that of its row."""
    states = model.through(lambda states: states, contexts)
    paintings = []
    with console.progress("Painting", len(rows), "images") as meter:
        for number, (row, row_states) in enumerate(zip(rows, states, strict=True)):
            (image,) = model.paint(row_states[None], [int(generator(0, "painting", number).integers(2**63))], options)
            if image is not None:
                generated, real = model.look([image, row.image])
                paintings.append(Painted(row.image, row.caption, image, float(generated @ real)))
            meter.advance()
    if blacked := len(rows) - len(paintings):
        console.warn(f"The safety checker blacked out {blacked} of {len(rows)} generated images, which are not scored.")
    if not paintings:
        return Scores({}, {})
    return Scores(
        {"painted_cosine": round(float(np.mean([painting.cosine for painting in paintings])), 4)},
        {},
        paintings=paintings,
    )


def with_paintings(scores: Scores, model: Grounded, pairs: Dataset, count: int, options: PaintingOptions) -> Scores:
    if not count or model.painter is None:
        return scores
    rows = pairs.first_rows[:: max(1, len(pairs.images) // count)][:count]
    return merged([scores, score_painting(model, rows, model.text_contexts([row.caption for row in rows]), options)])


def captioned(pairs: Dataset) -> Dataset:
    Corpus.of_pairs(pairs, "")  # refuses labels alone
    return replace(pairs.where(lambda sample: bool(sample.caption)), classes=[])


def _caption_scores(model: Grounded, pairs: Dataset, decoding: DecodingOptions) -> list[Scores]:
    world = current_world()
    images = pairs.images
    embeddings = gather_rows(model.look(list(images[world.part(len(images))])))

    def write(places: Sequence[int]) -> list[str]:
        return model.write([images[place] for place in places], embeddings[list(places), None].numpy(), decoding)

    sums = _caption_sums(model, model.script.captions(pairs.first_rows), embeddings)
    return [
        score_captions(world.divide(write, range(len(images))), Corpus.of_pairs(pairs, "")),
        _token_scores(*sums.double().numpy().T),
    ]


def _blind_caption_scores(model: Grounded, pairs: Dataset, train: Dataset) -> list[Scores]:
    firsts = pairs.first_rows
    end = [model.script.end] if model.network.config.caption_end else []
    rows = train.samples[:: 1 + len(train.samples) // _ROWS_COUNTED]
    counts = Counter(token for ids in model.script.captions(rows) for token in ids + end)
    commonest = counts.most_common(1)[0][0]
    total = counts.total() + model.script.lm.size + 1
    labels = [ids + end for ids in model.script.captions(firsts)]
    losses = [sum(np.log(total / (counts[token] + 1)) for token in ids) for ids in labels]
    return [
        score_captions([Counter(train.captions).most_common(1)[0][0]] * len(firsts), Corpus.of_pairs(pairs, "")),
        _token_scores(
            np.array(losses), np.array([ids.count(commonest) for ids in labels]), np.array(list(map(len, labels)))
        ),
    ]


@torch.no_grad()
def _caption_sums(model: Grounded, captions: list[Ids], embeddings: Tensor) -> Tensor:
    """[n,3]: loss, hits and labels."""
    script = model.script
    rank_slice = current_world().part(len(captions))
    sums = [torch.zeros(0, 3)]
    done = rank_slice.start
    for part in within(captions[rank_slice], _TOKENS_AT_ONCE):
        rows = Rows()
        for number, ids in enumerate(part):
            script.add_captions(rows, {number: ids}, learns_start=False)
        hidden = script.read(rows, model.network.inputs(embeddings[done : done + len(part)]))
        done = done + len(part)
        sums.append(
            label_sums(script.lm, model.network.table("outputs"), rows, hidden, len(part))[:, CAPTION, :3].cpu()
        )
    return gather_rows(torch.cat(sums))


def _token_scores(losses: np.ndarray, hits: np.ndarray, labels: np.ndarray) -> Scores:
    tally = Tally(hits[None].astype(np.float64), labels[None].astype(np.float64))
    return scores_of({"token_accuracy": tally}, {"caption_loss": round(float(losses.sum() / labels.sum()), 4)})


def _distinct_texts(firsts: Sequence[Sample]) -> tuple[list[str], Indices]:
    """With the image that each goes with."""
    places = list({row.caption: place for place, row in enumerate(firsts)}.values())
    places = [places[pick] for pick in np.linspace(0, len(places) - 1, min(len(places), MOST_TARGETS)).astype(int)]
    return [firsts[place].caption for place in places], np.array(places)


def _target_scores(conditions: Tensor, target: TargetEncoder, texts: list[str], owners: Indices, images: int) -> Scores:
    rank_texts = texts[current_world().part(len(texts))]
    targets = gather_rows(
        target.of(rank_texts, stores=True).cpu()[:, : conditions.shape[1]] if rank_texts else conditions[:0]
    )
    loss = float(generation_losses(conditions, targets).mean())
    centre = targets.mean(0)
    distances = torch.cdist((conditions - centre).flatten(1), (targets - centre).flatten(1))
    hits = (distances.argmin(1) == torch.arange(len(texts))).numpy()
    others = {"generation_loss": round(loss, 4), "targets": len(texts)}
    return scores_of({"target_r1": tally_hits(hits, owners, images)}, others)
