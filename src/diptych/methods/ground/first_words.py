"""Initial weights for the prefix and for IMG0, from which a language model writes captions before any step.

A language model repeats what it has just read. So the prefix begins as a blurred caption: a line break, the usual first
token, a least-squares guess of the words in each stretch, and the usual last token.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from diptych.methods.ground.network import GroundNetwork
from diptych.methods.ground.sequences import Ids, Rows, Script

# These three were chosen on validation data.
_RIDGE = 0.5  # of each coordinate's variance
_BOLDNESS = 4.0  # A guess shrinks to the mean, and the language model reads only what is about as long as a word.
_MOST_RARITY = 3.5  # the log of one over a token's fraction of the texts
_FEWEST_FOR_A_FRAME = 5  # visual tokens
_ROWS_AT_ONCE = 1024
_STEPS_FOR_IMG = 150
_LEARNING_RATE_FOR_IMG = 0.05


def fit_prefix(network: GroundNetwork, script: Script, images: Tensor, captions: Sequence[Ids]) -> None:
    """`images` [n,E] are standardised, one for each caption."""
    count = network.config.visual_tokens
    lm = script.lm
    # How many visual tokens are the same for every image: the line break, then the first and the last token.
    if count >= _FEWEST_FOR_A_FRAME:
        frame = 3
    elif count > 1:
        frame = 1
    else:
        frame = 0
    used = torch.tensor([token for ids in captions for token in set(ids)]).bincount()
    rarity = (len(captions) / used.clamp(min=1)).log().clamp(max=_MOST_RARITY).square() + 1e-3

    def embedded(ids: Ids) -> Tensor:
        return lm.embed(torch.tensor(ids)).float().cpu() / (lm.input_scale * float(network.row_size()))

    def stretches(ids: Ids) -> Tensor:
        """[stretches*D] Rare words weigh most, and each stretch has an even share of the weight."""
        weights = rarity[ids]
        parts = count - frame
        places = ((weights.cumsum(0) - weights / 2) * parts / weights.sum()).long().clamp(max=parts - 1)
        shares = (F.one_hot(places, parts).T + 1e-3) * weights
        return (shares @ embedded(ids) / shares.sum(1, keepdim=True)).flatten()

    centre = images.cpu().mean(0)
    images = images.cpu() - centre
    products = torch.zeros(images.shape[1], (count - frame) * lm.width)
    mean = torch.zeros((count - frame) * lm.width)
    for start in range(0, len(captions), _ROWS_AT_ONCE):
        targets = torch.stack([stretches(ids) for ids in captions[start : start + _ROWS_AT_ONCE]])
        products += images[start : start + _ROWS_AT_ONCE].T @ targets / len(captions)
        mean += targets.sum(0) / len(captions)
    variances = images.T @ images / len(captions) + _RIDGE * torch.eye(images.shape[1])
    weight = _BOLDNESS * torch.linalg.solve(variances, products).T
    first, last = (embedded([ids[place] for ids in captions[:_ROWS_AT_ONCE]]).mean(0) for place in (0, -1))
    before = [embedded([lm.words.line_break])[0], first][: min(frame, 2)]
    after = [last] if frame == 3 else []
    network.prefix.bias.copy_(torch.cat([*before, mean - weight @ centre, *after]))
    network.prefix.weight.zero_()[len(before) * lm.width :][: len(weight)] = weight.to(network.prefix.weight)


def fit_img_row(network: GroundNetwork, script: Script, embeddings: Tensor, captions: Sequence[Ids]) -> None:
    """IMG0 starts as a line break, and learns from the model's states where these captions end."""
    rows = Rows()
    lm = script.lm
    row = network.table("outputs")[0]
    for number, ids in enumerate(captions):
        script.add_captions(rows, {number: ids})
        script.add_texts(rows, {number: ids})
    places, targets = torch.tensor([label[:2] for label in rows.labels], device=row.device).unbind(1)
    hidden = script.read(rows, network.inputs(embeddings))[places].float()
    words = torch.cat([lm.logits(part, row[None][:0]).logsumexp(1) for part in hidden.split(_ROWS_AT_ONCE)])
    fitted = lm.rows()[1][lm.words.line_break].float().clone().requires_grad_()
    optimizer = torch.optim.Adam([fitted], _LEARNING_RATE_FOR_IMG * float(network.row_norms[1]) / lm.width**0.5)
    for _ in range(_STEPS_FOR_IMG):
        with torch.enable_grad():
            odds = lm.as_logits(hidden @ F.normalize(fitted, dim=0) * network.row_norms[1]) - words
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(odds, (targets == lm.size).float()).backward()
        optimizer.step()
    row.copy_(F.normalize(fitted, dim=0) * network.row_norms[1])
