"""Writing with the language model: captions by search, and replies token by token.

Shapes: B sequences, W beams, V tokens. Two more columns stand for the end of the text and for an image.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from diptych.methods.ground.config import ReplyOptions
from diptych.methods.ground.language import Reading
from diptych.methods.ground.network import GroundNetwork
from diptych.methods.ground.sequences import Ids, Script
from diptych.models.decoding import Rules, drawn_tokens

USUAL_NO_REPEAT = 4


def next_logits(script: Script, network: GroundNetwork, hidden: Tensor, shows: bool, boost: float = 1.0) -> Tensor:
    """[B,V+2]. All tokens that end a line are one, and so is IMG0 unless the reply `shows` images."""
    lm = script.lm
    words = script.lm.words
    logits = lm.logits(hidden, network.table("outputs")[:1])
    never = torch.full_like(logits[:, 0], -torch.inf)
    end = logits[:, words.enders].logsumexp(1)
    image = logits[:, lm.size] if script.block else never
    last = [end, image + math.log(boost)] if shows else [torch.logaddexp(end, image), never]
    logits[:, words.enders + words.special] = -torch.inf
    logits[:, words.size :] = -torch.inf
    return torch.cat([logits[:, : lm.size], torch.stack(last, dim=1)], dim=1)


class CaptionSteps:
    """A `Stepper`. Its end token is V."""

    def __init__(self, script: Script, network: GroundNetwork, embeddings: Tensor, prompt: Sequence[int]) -> None:
        self._script = script
        self._network = network
        ids = [token for number in range(len(embeddings)) for token in (*script.opening(number), *prompt)]
        self._reading = Reading(script.lm, script.embedded(ids, network.inputs(embeddings)).chunk(len(embeddings)))
        self._rows = torch.arange(len(embeddings), device=script.lm.device)[:, None]  # [B,W] among the reading's

    def first(self) -> Tensor:
        return self._logits()

    def step(self, tokens: Tensor, parents: Tensor) -> Tensor:
        if tokens.shape[1] > 1 or len(tokens) < len(self._reading.hidden):
            self._reading.select(self._rows.gather(1, parents).flatten())
        self._rows = torch.arange(tokens.numel(), device=tokens.device).view_as(tokens)
        # A beam that had nothing left to choose may hold any column.
        self._reading.extend(self._script.lm.embed(tokens.flatten().clamp(max=self._script.lm.words.size - 1)))
        return self._logits()

    def keep(self, sequences: Tensor) -> None:
        self._rows = self._rows[sequences]

    def _logits(self) -> Tensor:
        return next_logits(self._script, self._network, self._reading.hidden, False).unflatten(0, self._rows.shape)


@dataclass
class Draft:
    """A reply so far: texts, with the states [K,D] of an IMG block after each but the last."""

    texts: list[Ids] = field(default_factory=lambda: [[]])
    blocks: list[Tensor] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)  # of its text tokens
    pending: list[Tensor] | None = None  # the states of a block that is being read


def write_replies(
    script: Script,
    network: GroundNetwork,
    contexts: Sequence[Tensor],
    draws: Tensor,
    options: ReplyOptions,
    shows: bool,
    on_growth: Callable[[int, Draft], None] = lambda number, draft: None,
    questions: Collection[int] = (),
) -> list[Draft]:
    """`draws` [B,n] are uniform numbers. `on_growth` is called with each draft that has grown.

    The contexts that are `questions` get a word before any image.
    """
    lm = script.lm
    drafts = [Draft() for _ in contexts]
    unfinished = list(range(len(contexts)))
    end = lm.size
    image = lm.size + 1
    trained = network.table("inputs")
    most = options.max_length or 0
    rules = Rules(end, 0, most + 1, options.no_repeat or 0)
    reading = Reading(lm, contexts)

    def choose(number: int, logits: Tensor) -> int | None:
        """The next input of a draft that is between blocks; None ends it."""
        draft = drafts[number]
        written = torch.tensor(draft.texts[-1], dtype=torch.long, device=lm.device)
        scores = rules.applied(logits[None, None], written[None, None])[0]
        fewest = options.min_length
        if number in questions and most > 0:
            fewest = max(fewest, 1)
        if len(draft.log_probs) < fewest:
            scores[:, end:] = -torch.inf
        if len(draft.log_probs) >= most or not scores.isfinite().any():
            token = image if int(scores.argmax()) == image else end
        elif options.sample:
            draw = draws[number, len(draft.log_probs) + len(draft.blocks), None].to(lm.device)
            token = int(drawn_tokens(scores, draw, options.temperature, options.top_p))
        else:
            token = int(scores.argmax())
        if token == image or (token == end and options.picture == "force" and not draft.blocks):
            draft.pending = []
            return script.block[0]
        if token == end:
            return None
        draft.texts[-1].append(token)
        draft.log_probs.append(float(scores[0, token]))
        on_growth(number, draft)
        return token

    def advance(number: int, state: Tensor, logits: Tensor) -> int | None:
        draft = drafts[number]
        if draft.pending is not None:
            draft.pending.append(state)
            if len(draft.pending) < len(script.block):
                return script.block[len(draft.pending)]
            draft.blocks.append(torch.stack(draft.pending).float())
            draft.texts.append([])
            draft.pending = None
            on_growth(number, draft)
        return choose(number, logits) if len(draft.blocks) < options.max_pictures else None

    while True:
        all_logits = next_logits(script, network, reading.hidden, shows, options.boost)
        inputs = list(map(advance, unfinished, reading.hidden, all_logits))
        if not (continuing := [row for row, token in enumerate(inputs) if token is not None]):
            return drafts
        if len(continuing) < len(unfinished):
            reading.select(torch.tensor(continuing, device=lm.device))
            unfinished = [unfinished[row] for row in continuing]
        reading.extend(script.embedded([token for token in inputs if token is not None], trained))
