"""The report's examples: the searches that training helped most and least, captions, and answers."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL.Image import Image
from PIL.Image import new as new_image

from diptych.data.media.images import ImageRef, open_image
from diptych.evaluation.scores import Answered, Captioned, Searches
from diptych.evaluation.verdict import Change

_EXAMPLES = 4
_ANSWERS = 6
_HITS = 4
_THUMBNAIL_SIDE = 128


@dataclass(frozen=True)
class Hit:
    image: ImageRef
    is_true: bool


@dataclass(frozen=True)
class Example:
    text: str
    wanted: ImageRef
    rank_before: int
    rank_after: int
    hits_before: list[Hit]
    hits_after: list[Hit]


def best_and_worst(before: Searches, after: Searches) -> tuple[list[Example], list[Example]]:
    most_helped = np.lexsort((-before.ranks, after.ranks / before.ranks))
    most_wrong = np.lexsort((before.ranks, -after.ranks))
    most_wrong = most_wrong[after.ranks[most_wrong] > 1]
    shown: set[int] = set()  # images; another caption of the same one would show little that is new

    def take(order: np.ndarray, most: int) -> list[Example]:
        examples: list[Example] = []
        for query in order[:200].tolist():
            true = after.links[after.links[:, 0] == query, 1].tolist()
            if len(examples) < most and true[0] not in shown:
                shown.add(true[0])
                ranks = int(before.ranks[query]), int(after.ranks[query])
                hits = _hits(before, query, true), _hits(after, query, true)
                examples.append(Example(after.texts[query], after.images[true[0]], *ranks, *hits))
        return examples

    best = take(most_helped, min(_EXAMPLES, -(-len(after.texts) // 2)))
    return best, take(most_wrong, _EXAMPLES)


def captioned_examples(changes: list[Change]) -> dict[str, list[tuple[Captioned, Captioned]]]:
    """Before and after, from the first set with images. Most are evenly spaced, so that they flatter nothing."""
    change = next((change for change in changes if change.after.captions), None)
    pairs = list(zip(change.before.captions, change.after.captions, strict=True)) if change else []
    shown = range(0, len(pairs), max(1, len(pairs) // (2 * _EXAMPLES)))[: 2 * _EXAMPLES]
    others = sorted((pair for place, pair in enumerate(pairs) if place not in shown), key=lambda pair: pair[1].cider)
    return {
        "From all over the set": [pairs[place] for place in shown],
        "Highest CIDEr": others[_EXAMPLES:][-_EXAMPLES:][::-1],
        "Lowest CIDEr": others[:_EXAMPLES],
    }


def answered_examples(answers: Sequence[Answered]) -> dict[str, list[Answered]]:
    """Evenly spaced, so that they flatter nothing, and of different images."""
    examples = {}
    for heading, is_right in (("Right", True), ("Wrong", False)):
        own = list({answer.image.key: answer for answer in answers if (answer.score >= 0.5) == is_right}.values())
        examples[heading] = own[:: max(1, len(own) // _ANSWERS)][:_ANSWERS]
    return {heading: own for heading, own in examples.items() if own}


def thumbnail(image_ref: ImageRef) -> str:
    if image_ref.location == b"":  # Only its regions are stored.
        return data_url(new_image("L", (1, 1), 200), "PNG")
    image = open_image(image_ref, smallest_side=2 * _THUMBNAIL_SIDE)
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    image.info.clear()  # A report gets passed around, so it carries no image's metadata.
    return data_url(image, "JPEG")


def data_url(image: Image, kind: str) -> str:
    encoded = io.BytesIO()
    image.save(encoded, kind, quality=80)
    return f"data:image/{kind.lower()};base64," + base64.b64encode(encoded.getvalue()).decode()


def _hits(searches: Searches, query: int, true: list[int]) -> list[Hit]:
    best = (
        np.argsort(searches.penalties - searches.image_embeddings @ searches.text_embeddings[query])
        if searches.best is None
        else searches.best[query]
    )
    return [Hit(searches.images[place], place in true) for place in best[:_HITS].tolist()]
