"""Scores of written captions against a dataset's references."""

from collections.abc import Sequence

import numpy as np

from diptych.data.media.images import ImageRef
from diptych.data.text.corpus import Corpus
from diptych.evaluation.scores import Captioned, Scores
from diptych.metrics.captions import bleu, cider, mean_tally, rouge_l
from diptych.metrics.ranks import Embeddings
from diptych.metrics.words import words_of

_CLIP_SCORE_WEIGHT = 2.5  # Hessel et al., 2021


def score_captions(
    captions: Sequence[str], pairs: Corpus, embeddings: tuple[Embeddings, Embeddings] | None = None
) -> Scores:
    """One caption for each of `pairs.inputs`. The `embeddings` of the images and of the captions give CLIPScore."""
    references: dict[str, list[str]] = {key: [] for key in pairs.inputs}
    for example in pairs.examples:
        references[example.key] += example.texts.values()
    caption_words = list(map(words_of, captions))
    reference_words = [list(map(words_of, texts)) for texts in references.values()]
    tallies = {"cider": cider(caption_words, reference_words), "rouge_l": rouge_l(caption_words, reference_words)}
    tallies |= {f"bleu{order}": tally for order, tally in enumerate(bleu(caption_words, reference_words), start=1)}
    if embeddings is not None:
        tallies["clip_score"] = mean_tally(_CLIP_SCORE_WEIGHT * np.einsum("ne,ne->n", *embeddings).clip(0))
    images = [item for item in pairs.inputs.values() if isinstance(item, ImageRef)]
    shown = list(map(Captioned, images, captions, references.values(), 100 * tallies["cider"].hits[0]))
    values = {name: round(tally.score(), 2) for name, tally in tallies.items()}
    return Scores(values | {"images": len(images)}, tallies, captions=shown)
