"""How images, captions and IMG tokens are laid out, alike in training and in use.

An id from 0 up is a token of the vocabulary. Negative ids are the rows of `GroundNetwork.inputs`: -1 is IMG0.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from diptych.data.dataset import Sample
from diptych.data.text.tidying import tidy
from diptych.methods.ground.language import LanguageModel
from diptych.methods.ground.shape import GroundConfig
from diptych.models.transfer import to_device

Ids = list[int]
CAPTION, TEXT = range(2)  # the kinds of labels: after an image, and without one


@dataclass
class Rows:
    """Sequences laid end to end."""

    ids: Ids = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    frozen: list[int] = field(default_factory=list)  # each one's tokens before the first trained input
    # Where each is predicted, its target, its example, its kind, and whether that place is frozen.
    labels: list[tuple[int, int, int, int, bool]] = field(default_factory=list)
    blocks: list[int] = field(default_factory=list)  # where each example's IMG0 stands

    def add(self, ids: Ids, labels: Sequence[tuple[int, int, int]] = (), kind: int = TEXT) -> None:
        """A label is the place of its own token, its target and its example. A first token has none."""
        start = len(self.ids)
        frozen = next((place for place, token in enumerate(ids) if token < 0), len(ids))
        self.labels += [(start + at - 1, target, owner, kind, at <= frozen) for at, target, owner in labels if at]
        self.ids += ids
        self.lengths.append(len(ids))
        self.frozen.append(frozen)


class Script:
    def __init__(self, config: GroundConfig, lm: LanguageModel) -> None:
        self.config = config
        self.lm = lm
        self.start = lm.words.start
        self.closing: Ids = []  # what stands between a text and its IMG tokens
        (self.prompt,) = lm.words.ids([config.prompt.strip()])
        self.block = [-1 - token for token in range(config.img_tokens)]

    @property
    def end(self) -> int:
        """As a target. A finished description calls for its image, so IMG0 ends it."""
        return self.lm.size if self.block else self.lm.words.enders[0]

    def image(self, number: int) -> Ids:
        first = self.config.img_tokens + number * self.config.visual_tokens
        return [-1 - row for row in range(first, first + self.config.visual_tokens)]

    def texts(self, texts: Sequence[str], follow_prompt: bool = False) -> list[Ids]:
        """At full length."""
        gap = " " if follow_prompt and self.prompt else ""
        return self.lm.words.ids([gap + tidy(text) for text in texts])

    def training_texts(self, texts: Sequence[str]) -> list[Ids]:
        return self.texts(texts)

    def captions(self, rows: Sequence[Sample]) -> list[Ids]:
        """As they follow an image. None is empty."""
        ids = self.texts([row.caption for row in rows], follow_prompt=True)
        return [caption[: self.config.max_tokens] or [self.lm.words.enders[0]] for caption in ids]

    def opening(self, number: int) -> Ids:
        """What an image's description follows."""
        return [*self.image(number), *self.start, *self.prompt]

    def add_captions(self, rows: Rows, captions: dict[int, Ids], learns_start: bool = True) -> None:
        """[prefix start prompt caption], and for a joined example [prefix prompt caption]. They go by their numbers."""
        ids: Ids = []
        labels = []
        for number, caption in captions.items():
            start = [] if ids else self.start
            ids += self.image(number)
            labels += [(len(ids), token, number) for token in start if learns_start]
            ids += start + self.prompt
            targets = [*caption, self.end] if self.config.caption_end else caption
            labels += [(len(ids) + at, token, number) for at, token in enumerate(targets)]
            ids += caption
        rows.add(ids[: labels[-1][0]], labels, CAPTION)  # The last label's own token need not be read.

    def add_texts(self, rows: Rows, texts: dict[int, Ids]) -> None:
        """[start text IMG], and for a joined example [text IMG]."""
        ids = list(self.start)
        labels = []
        for number, text in texts.items():
            labels += [(len(ids) + at, token, number) for at, token in enumerate([*text, self.lm.size])]
            rows.blocks.append(len(rows.ids) + len(ids) + len(text))
            ids += text + self.block
        rows.add(ids[: len(ids) - len(self.block) + self.config.tokens_read], labels)

    def embedded(self, ids: Sequence[int], trained: Tensor) -> Tensor:
        """[n,D], with the `trained` inputs in their places."""
        numbers = to_device(torch.tensor(ids), trained.device)
        frozen_inputs = self.lm.embed(numbers.clamp(min=0)).float()
        if not len(trained):
            return frozen_inputs
        trained_inputs = F.embedding((-1 - numbers).clamp(min=0), trained) * self.lm.input_scale
        return torch.where(numbers[:, None] < 0, trained_inputs, frozen_inputs)

    def read(self, rows: Rows, trained: Tensor) -> Tensor:
        return self.lm.read(self.embedded(rows.ids, trained), np.array(rows.lengths), np.array(rows.frozen))

    def states(self, rows: Rows, hidden: Tensor, offsets: range) -> Tensor:
        """[examples,K,D] at these distances from each IMG0."""
        places = torch.tensor(rows.blocks)[:, None] + torch.tensor(offsets)
        return F.embedding(to_device(places, hidden.device), hidden).float()
