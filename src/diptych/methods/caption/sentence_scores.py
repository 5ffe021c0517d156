"""Scores on sentences alone, and the baselines that a new decoder has to beat."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from diptych.evaluation.scores import Scores, tally_hits
from diptych.methods.caption.decoder import CaptionDecoder
from diptych.methods.caption.targets import Targets
from diptych.metrics.ranks import Indices

_TEXTS_AT_ONCE = 64


@dataclass(frozen=True)
class Sentences:
    targets: Targets
    embeddings: Tensor  # [rows,1,E] the encoder's

    @torch.no_grad()
    def score(self, decoder: CaptionDecoder) -> Scores:
        """How well each is rebuilt from its own feature, without noise."""
        losses = []
        hits = []
        for chosen in torch.arange(len(self.targets.rows)).split(_TEXTS_AT_ONCE):
            features = decoder.space.of_texts(self.embeddings[self.targets.rows[chosen.numpy()]])
            chunk_losses, logits, true = decoder.eval()(features, *self.targets.padded(chosen.numpy()))
            losses.append(chunk_losses.cpu())
            hits.append((logits.argmax(1) == true).cpu())
        return self._scores(torch.cat(losses).numpy(), torch.cat(hits).numpy())

    def score_commonest(self, counts: Indices) -> Scores:
        """The scores of a unigram baseline, from the training `counts` [languages,V]."""
        targets = self.targets
        true = np.insert(targets.tokens, targets.lengths.cumsum(), counts.shape[1] - 1)
        languages = targets.languages.repeat(targets.lengths + 1)
        probabilities = (counts + 1) / (counts + 1).sum(1, keepdims=True)
        return self._scores(-np.log(probabilities[languages, true]), counts.argmax(1)[languages] == true)

    def _scores(self, losses: np.ndarray, hits: np.ndarray) -> Scores:
        owners = self.targets.rows.repeat(self.targets.lengths + 1)
        tally = tally_hits(hits, owners, len(self.embeddings))
        values = {"token_accuracy": round(tally.score(), 2), "loss": round(float(losses.mean()), 4)}
        return Scores(values | {"sentences": tally.hits.shape[1]}, {"token_accuracy": tally})
