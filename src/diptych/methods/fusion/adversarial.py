"""VILLA (Gan et al., 2020): perturbations of the embeddings climb the loss while the weights' gradients add up."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from diptych.methods.fusion.config import FusionOptions
from diptych.methods.fusion.losses import HeadLoss
from diptych.methods.fusion.network import FusionNetwork, Shifts
from diptych.methods.fusion.sequences import Packed
from diptych.models.transfer import to_device

_SIDES: dict[str, list[tuple[int, ...]]] = {
    "text": [(0,)],
    "image": [(1,)],
    "both": [(0, 1)],
    "alternating": [(0,), (1,)],
}


def adversarial_loss(
    run: Callable[[Shifts], list[HeadLoss]],
    network: FusionNetwork,
    packed: Packed,
    pick_weight: float,
    options: FusionOptions,
    backward: Callable[[Tensor], None],
) -> tuple[Tensor, list[HeadLoss]]:
    """Goes `backward` through all passes but the last. The result has the value of all, and the remaining gradient.

    Each pick's loss counts `pick_weight` times.
    """
    device = network.words.device
    widths = (network.words.shape[1], network.config.regions.width)
    owners = [
        to_device(torch.from_numpy(np.repeat(np.arange(len(packed.sizes)), packed.sizes[:, side])), device)
        for side in (0, 1)
    ]
    shifts = [network.words.new_zeros(len(rows), width) for rows, width in zip(owners, widths, strict=True)]
    groups = _SIDES[options.adversarial or ""]
    clean = run((None, None)) if options.adv_kl else []
    # The clean pass is differentiated once, at the end, by the sum of what the divergences ask of it.
    held = [part.outputs.detach().requires_grad_() for part in clean]
    pulls = [torch.zeros_like(outputs) for outputs in held]
    done = torch.zeros((), device=device)
    for step in range(options.adv_steps):
        for sides in groups:
            moving = {side: shifts[side].detach().requires_grad_() for side in sides}
            scored = run((moving.get(0), moving.get(1)))
            weight = pick_weight / options.adv_steps / len(groups)
            loss = weight * torch.stack([part.losses.sum() for part in scored]).sum()
            if held:
                steadiness = weight * options.adv_kl * torch.stack(list(map(_divergence, held, scored))).sum()
                for pull, gradient in zip(pulls, torch.autograd.grad(steadiness, held, retain_graph=True), strict=True):
                    pull += gradient
                loss = loss + steadiness
            if step == options.adv_steps - 1 and sides is groups[-1]:
                break
            backward(loss)
            done = done + loss.detach()
            for side, shift in moving.items():
                if shift.grad is not None:
                    shifts[side] = moved(shift.detach(), shift.grad, owners[side], len(packed.sizes), options)
    for part, pull in zip(clean, pulls, strict=True):
        loss = loss + ((part.outputs - part.outputs.detach()) * pull).sum()
    return loss + done, clean or scored


def moved(shift: Tensor, gradient: Tensor, owners: Tensor, count: int, options: FusionOptions) -> Tensor:
    """[n,D] one step up the gradient. A norm spans all rows of one of the `count` owners."""

    def norms(values: Tensor) -> Tensor:
        if options.adv_norm == "l2":
            return values.new_zeros(count).index_add_(0, owners, values.square().sum(1)).sqrt()[owners, None]
        return values.new_zeros(count).scatter_reduce_(0, owners, values.abs().amax(1), "amax")[owners, None]

    shift = shift + options.adv_lr * gradient / norms(gradient).clamp(min=1e-12)
    if not options.adv_max:
        return shift
    if options.adv_norm == "linf":
        return shift.clamp(-options.adv_max, options.adv_max)
    return shift * (options.adv_max / norms(shift)).clamp(max=1)


def _divergence(clean: Tensor, scored: HeadLoss) -> Tensor:
    """KL both ways, summed over the rows. For vectors, that of Gaussians around them."""
    apart = clean - scored.outputs
    if scored.kind == "regression":
        return apart.square().mean(1).sum()
    if scored.kind == "sigmoid" and clean.shape[1] == 1:
        return ((clean.sigmoid() - scored.outputs.sigmoid()) * apart).sum() / 2
    summed = ((F.softmax(clean, 1) - F.softmax(scored.outputs, 1)) * apart).sum()
    return summed / 2 if clean.shape[1] == 2 else summed
