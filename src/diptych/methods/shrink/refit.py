"""Refitting an image tower's last matrix, so that its merged tokens are pooled as the teacher's were.

Shapes: N images, I inputs of the matrix, E its outputs.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from diptych.data.media.images import ImageRef
from diptych.metrics.ranks import Embeddings
from diptych.models.encoder import Encoder

_RIDGES = [4.0**power for power in range(-2, 5)]  # relative to the inputs' mean squared length


@torch.no_grad()
def refit_pooling(encoder: Encoder, groups: Sequence[Sequence[ImageRef]], targets: Embeddings) -> nn.Linear | None:
    """Ridge regression towards the present weights. Returns the layer, if that helped on every group of images."""
    tower = encoder.model.image
    if (layer := tower.last_matrix) is None:
        return None
    with tower.watching_last_matrix() as watched:
        encoder.embed_images([image for group in groups for image in group])
    inputs, outputs = map(torch.cat, watched)
    errors = torch.from_numpy(targets) * outputs.norm(dim=1, keepdim=True) - outputs  # [N,E]
    if layer.bias is not None:
        bias_input = inputs.norm(dim=1).mean()  # The bias is the weight of one more, constant input.
        inputs = torch.cat([inputs, bias_input.expand(len(inputs), 1)], dim=1)
    coefficients = _best_coefficients(inputs.double(), errors.double(), [len(group) for group in groups])
    if coefficients is None:
        return None
    change = (coefficients.T @ inputs.double()).float().to(layer.weight.device)  # [E,I]
    layer.weight.add_(change[:, : layer.in_features])
    if layer.bias is not None:
        layer.bias.add_(bias_input.item() * change[:, -1])
    return layer


def _best_coefficients(inputs: Tensor, errors: Tensor, group_sizes: list[int]) -> Tensor | None:
    """[N,E] in the dual form, with the ridge that leaves the least error on an image that is left out."""

    def by_group(residuals: Tensor) -> Tensor:
        return torch.stack([part.mean() for part in residuals.square().sum(1).split(group_sizes)])

    kernel = inputs @ inputs.T
    unfitted = by_group(errors)
    least = unfitted.sum()
    best = None
    for ridge in _RIDGES:
        inverse = torch.linalg.inv(kernel + ridge * kernel.diagonal().mean() * torch.eye(len(kernel)))
        coefficients = inverse @ errors
        left_out = by_group(coefficients / inverse.diagonal()[:, None])
        if (left_out <= unfitted).all() and left_out.sum() < least:
            least = left_out.sum()
            best = coefficients
    return best
