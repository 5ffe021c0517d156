"""How differently a model ranks general texts for general photos than its base did."""

from typing import Any, NamedTuple

import numpy as np

from diptych import console
from diptych.evaluation.scores import Embedder
from diptych.forgetting.general import general_inputs
from diptych.metrics.ranks import Vectors

LIMIT = 5.0  # see docs/benchmarks.md


class Probed(NamedTuple):
    pictures: Vectors
    texts: Vectors


def probe(model: Embedder) -> Probed:
    general = general_inputs("probe")
    with console.silenced():
        return Probed(model.embed_images(general.pictures), model.embed_texts(general.texts))


def drift(before: Probed, after: Probed, advice: str) -> dict[str, Any]:
    """As a result has it. It compares cosines, so the two models need not share a space."""
    value = round(100 * (1 - float((_profiles(before) * _profiles(after)).sum(1).mean())), 1) + 0.0
    forgot = not value <= LIMIT
    figure = f"drift on general photos and texts is {value:.1f}, where over {LIMIT:g} is a warning"
    summary = (
        f"The model has lost general ability: {figure}. {advice}"
        if forgot
        else f"No large loss of general ability shows: {figure}."
    )
    return {"value": value, "limit": LIMIT, "forgot": forgot, "summary": summary}


def _profiles(probed: Probed) -> Vectors:
    """[pictures,texts] cosines. Each row is centred and of unit length, since its level and scale change no ranking."""
    cosines = probed.pictures @ (probed.texts - probed.texts.mean(0)).T
    return np.asarray(cosines / (np.linalg.norm(cosines, axis=1, keepdims=True) + 1e-12))
