"""Finding a story's last image from more and more of the story, or a dialogue's from more and more of its turns."""

from collections.abc import Iterator, Sequence

import numpy as np

from diptych.data.dataset import Dataset, Sample
from diptych.errors import InputError
from diptych.evaluation.scores import Scores, scores_of, tally_hits
from diptych.methods.ground.config import PaintingOptions
from diptych.methods.ground.model import Grounded
from diptych.methods.ground.scores import score_painting
from diptych.methods.ground.turns import Context
from diptych.metrics.ranks import best_ranks, numbered
from diptych.shared.chat.messages import Item

MOST_TURNS = 20
Story = Sequence[Sample]


def score_stories(model: Grounded, rows: Dataset, painted: int, options: PaintingOptions) -> Scores:
    """Rows of one group are a story, or a dialogue if they have one image. All last images are the candidates."""
    groups: dict[str, list[Sample]] = {}
    for row in rows.samples:
        if not row.group:
            raise InputError(f"In {rows.name}, the row of {row.image.source} names no story.")
        groups.setdefault(row.group, []).append(row)
    stories = list(groups.values())
    lasts = [story[-1] for story in stories]
    owners = numbered(row.image.key for row in lasts)
    distinct = {row.image.key: row.image for row in lasts}
    model.look(list(rows.images))  # in large batches
    images = model.embed_images(distinct.values())
    links = np.stack([np.arange(len(stories)), owners], axis=1)
    tallies = {}
    others = dict[str, float](stories=len(stories), images=len(images))
    for name, contexts in _context_variants(model, stories):
        ranks = best_ranks(model.through(model.queries, contexts).numpy(), images, links)
        for depth in (1, 5, 10):
            tallies[f"{name}/text_to_image_r{depth}"] = tally_hits(ranks <= depth, owners, len(images))
        if painted and model.painter is not None:
            cosine = score_painting(model, lasts[:painted], contexts[:painted], options).values["painted_cosine"]
            others[f"{name}/painted_cosine"] = cosine
    return scores_of(tallies, others)


def _context_variants(model: Grounded, stories: Sequence[Story]) -> Iterator[tuple[str, list[Context]]]:
    """A story that is shorter than a length counts whole."""

    def context(story: Story, length: int, with_images: bool) -> Context:
        is_dialogue = all(row.image.key == story[-1].image.key for row in story)
        items: list[Item] = []
        for row in story[:length] if is_dialogue else story[-length:]:
            if with_images and row.image.key != story[-1].image.key:
                items.append(row.image)
            items.append(row.caption)
        return model.story_context(items)

    has_images = any(row.image.key != story[-1].image.key for story in stories for row in story)
    for length in range(1, min(MOST_TURNS, max(map(len, stories))) + 1):
        yield f"{length}_turns", [context(story, length, with_images=False) for story in stories]
        if has_images and length > 1:
            yield f"{length}_turns_with_pictures", [context(story, length, with_images=True) for story in stories]
