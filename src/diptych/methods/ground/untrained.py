"""A new network. What can be fitted in closed form is, so that a short run has only the rest to learn."""

import numpy as np
import torch
from torch import Tensor

from diptych.data.dataset import Dataset
from diptych.methods.ground.config import GroundOptions
from diptych.methods.ground.model import Grounded
from diptych.methods.ground.network import GroundNetwork
from diptych.methods.ground.shape import GroundConfig
from diptych.methods.ground.start import Start
from diptych.metrics.ranks import numbered

_ROWS_FOR_A_MEAN = 64
_FROZEN_ROWS_AT_ONCE = 8192
_RIDGE = 0.3  # of the mean variance, at as many rows as the states are wide
_WHITENING = 0.25  # the power of each component's variance that is divided out
_WEIGHT_SIZE = 0.1  # of a fitted head, so that the first steps do not undo the fit


@torch.no_grad()
def untrained(
    start: Start, config: GroundConfig, options: GroundOptions, train: Dataset, vectors: Tensor
) -> GroundNetwork:
    """`vectors` are those of the distinct pictures. New weights are drawn from torch's generator."""
    if start.earlier is not None:
        network = GroundNetwork(config.model_copy(update={"has_decision_head": False, "threshold": None}))
        network.load_state_dict(start.earlier.state_dict())
        return network
    network = GroundNetwork(config)
    network.pictures.fit(vectors.float())
    _like_frozen_rows(network, start.lm.rows())
    if config.retrieval is None:
        return network
    owners = numbered(sample.picture.key for sample in train.samples)
    count = min(len(owners), max(_ROWS_FOR_A_MEAN, 0 if options.dry_run else options.fit_rows or 0))
    rows = np.linspace(0, len(owners) - 1, count).astype(np.int64)
    texts = [train.samples[row].caption for row in rows]
    states = Grounded(network, start.lm, start.encoder).first_states(texts)
    network.states.fit(states)
    if options.fit_rows:
        pictures = network.pictures(vectors)
        _fit_picture_head(network, pictures)
        if config.retrieval.kind == "linear":
            _fit_query_head(network, network.states(states), network.picture_head(pictures[owners[rows]]))
    if start.target is not None:
        usual = start.target.of(texts[:: 1 + len(texts) // _ROWS_FOR_A_MEAN]).mean(0)
        network.usual_target.copy_(usual[: len(network.usual_target)])
        network.empty_target.copy_(start.target.of([""])[0])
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


def _fit_picture_head(network: GroundNetwork, pictures: Tensor) -> None:
    """The pictures' principal components. Rows that there are none for stay random, and small."""
    variances, axes = torch.linalg.eigh((pictures.T @ pictures).cpu().double() / len(pictures))
    weight = network.picture_head.weight
    variances, axes = variances.flip(0)[: len(weight)], axes.T.flip(0)[: len(weight)]
    components = axes * (variances.clamp(min=0) + variances.mean() / 100 + 1e-9)[:, None] ** -_WHITENING
    weight.mul_(0.01)[: len(components)] = (components * _WEIGHT_SIZE / components.std()).to(weight)
    network.picture_head.bias.zero_()


def _fit_query_head(network: GroundNetwork, states: Tensor, wanted: Tensor) -> None:
    states, wanted = states.cpu().double(), wanted.cpu().double()
    products = states.T @ states + _RIDGE * states.shape[1] * torch.eye(states.shape[1])
    weight = torch.linalg.solve(products, states.T @ wanted).T
    if weight.std() > 1e-9:  # Equal texts fit nothing.
        network.query_head.out.weight.copy_(weight * _WEIGHT_SIZE / weight.std())
        network.query_head.out.bias.zero_()
