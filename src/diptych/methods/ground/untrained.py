"""A new network. What can be fitted in closed form is, so that a short run has only the rest to learn."""

import numpy as np
import torch
from torch import Tensor

from diptych.data.dataset import Dataset
from diptych.methods.ground.base_models import BaseModels
from diptych.methods.ground.config import GroundOptions
from diptych.methods.ground.first_words import fit_img_row, fit_prefix
from diptych.methods.ground.intents import fit_intents
from diptych.methods.ground.model import grounded_on
from diptych.methods.ground.network import GroundNetwork, LinearHead
from diptych.methods.ground.sequences import Ids
from diptych.methods.ground.shape import GroundConfig
from diptych.metrics.ranks import Indices, numbered
from diptych.models.canonical import canonical_maps

_ROWS_FOR_A_MEAN = 64
_ROWS_FOR_THE_PREFIX = 30_000
_FROZEN_ROWS_AT_ONCE = 8192
_RIDGES = (0.1, 2.0)  # for states and for images; chosen on validation data
_SIGHTED_RIDGES = (0.03, 3.0)
_ROWS_OF_THE_RIDGES = 3000  # at which they apply unscaled
_WEIGHT_SIZE = 0.1  # of a fitted head, so that the first steps do not undo the fit


@torch.no_grad()
def untrained(
    base: BaseModels, config: GroundConfig, options: GroundOptions, train: Dataset, embeddings: Tensor
) -> GroundNetwork:
    """`embeddings` are those of the distinct images. New weights are drawn from torch's generator."""
    if base.earlier is not None:
        network = GroundNetwork(config.model_copy(update={"has_decision_head": False, "threshold": None}))
        network.load_state_dict(base.earlier.state_dict())
        return network
    network = GroundNetwork(config)
    network.pictures.fit(embeddings.float())
    _like_frozen_rows(network, base.lm.rows())
    model = grounded_on(network, base.lm, base.encoder)
    owners = numbered(sample.image.key for sample in train.samples)

    def spread(count: int) -> tuple[Indices, list[str]]:
        rows = np.linspace(0, len(owners) - 1, min(len(owners), count)).astype(np.int64)
        return rows, [train.samples[row].caption for row in rows]

    def captions(count: int) -> tuple[Tensor, list[Ids]]:
        rows = spread(count)[0]
        return embeddings[owners[rows]], model.script.captions([train.samples[row] for row in rows])

    if config.is_sighted:
        fit_intents(model, spread(_ROWS_FOR_THE_PREFIX)[1])
    elif options.fit_rows:
        images, ids = captions(_ROWS_FOR_THE_PREFIX)
        fit_prefix(network, model.script, network.pictures(images), ids)
    if config.retrieval is None:
        return network
    if options.fit_rows and not config.is_sighted:
        fit_img_row(network, model.script, *captions(_ROWS_FOR_A_MEAN))
    fit_rows = 0 if options.dry_run else options.fit_rows or 0
    rows, texts = spread(max(_ROWS_FOR_A_MEAN, fit_rows))
    states = model.first_states(texts, as_in_training=True)
    network.states.fit(states)
    if options.fit_rows:
        _fit_retrieval(network, network.states(states), network.pictures(embeddings[owners[rows]]))
    if base.target is not None:
        usual = base.target.of(texts[:: 1 + len(texts) // _ROWS_FOR_A_MEAN]).mean(0)
        network.usual_target.copy_(usual[: len(network.usual_target)])
        network.empty_target.copy_(base.target.of([""])[0])
        network.target_head.out.weight.mul_(0.1)  # It starts near the usual target.
    return network


def _like_frozen_rows(network: GroundNetwork, tables: tuple[Tensor, Tensor]) -> None:
    for place, (name, table) in enumerate(zip(("inputs", "outputs"), tables, strict=True)):
        parts = table.split(_FROZEN_ROWS_AT_ONCE)
        network.row_norms[place] = torch.cat([part.float().norm(dim=1) for part in parts]).mean()
        if name in network.img_rows:
            mean = torch.stack([part.float().sum(0) for part in parts]).sum(0).cpu() / len(table)
            spread = (network.row_norms[place].square() - mean.square().sum()).clamp(min=1e-4) / table.shape[1]
            network.img_rows[name].mul_(spread.sqrt()).add_(mean)
    network.renormalise()


def _fit_retrieval(network: GroundNetwork, states: Tensor, images: Tensor) -> None:
    """From the rows' standardised states [n,D] and images [n,E]. A head's spare rows stay random, and small."""
    usual = _SIGHTED_RIDGES if network.config.is_sighted else _RIDGES
    ridges = [ridge * (_ROWS_OF_THE_RIDGES / len(states)) ** 0.5 for ridge in usual]
    maps, strongest = canonical_maps((states, images), ridges)
    query_layer = network.query_head.out if isinstance(network.query_head, LinearHead) else None
    heads = query_layer, network.picture_head
    for head, projection in zip(heads, maps, strict=True):
        if head is not None and strongest > 1e-6:  # Equal texts fit nothing.
            components = projection.T[: len(head.weight)]
            head.weight.mul_(0.01)[: len(components)] = (components * _WEIGHT_SIZE / components.std()).to(head.weight)
            head.bias.zero_()
