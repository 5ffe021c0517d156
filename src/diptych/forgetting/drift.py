"""How differently a model ranks general texts for general photos than its base did."""

from typing import Any, NamedTuple

import numpy as np

from diptych import console
from diptych.data.general.inputs import general_inputs
from diptych.evaluation.scores import Embedder
from diptych.metrics.ranks import Embeddings

LIMIT = 5.0  # between the drifts of models that lost 3 points of ImageNet top-1, and 10
_RIVALS = 8  # the texts that come near to winning a photo


class Probed(NamedTuple):
    images: Embeddings
    texts: Embeddings


def probe(model: Embedder) -> Probed:
    general = general_inputs("probe")
    with console.collected():  # That a text of ours is too long for the model is nothing to warn of.
        return Probed(model.embed_images(general.images), model.embed_texts(general.texts))


def drift(before: Probed, after: Probed, advice: str) -> dict[str, Any]:
    """As a result has it. It compares cosines, so the two models need not share a space."""
    old, new = (probed.images @ probed.texts.T for probed in (before, after))  # [images,texts]
    rivals = np.argsort(-old, axis=1)[:, :_RIVALS]
    old, new = (_standardised(np.take_along_axis(cosines, rivals, axis=1)) for cosines in (old, new))
    value = round(50 * float(((old - new) ** 2).sum(1).mean()), 1)  # 100 × (1 − the correlation)
    figure = f"{value:.1f}, where over {LIMIT:g} warns of lost general ability."
    if forgot := not value <= LIMIT:
        summary = f"The model has drifted far on general photos and texts: {figure} {advice}"
    else:
        summary = f"Drift on general photos and texts is {figure}"
    return {"value": value, "limit": LIMIT, "forgot": forgot, "summary": summary}


def _standardised(cosines: Embeddings) -> Embeddings:
    """A row's level and scale change no ranking."""
    centred = cosines - cosines.mean(1, keepdims=True)
    return np.asarray(centred / (np.linalg.norm(centred, axis=1, keepdims=True) + 1e-12))
