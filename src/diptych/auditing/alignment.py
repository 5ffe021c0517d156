"""Whether one image is a cropped, turned or mirrored copy of another, by laying it onto the other.

Two photos of one thing can be as close in embedding as a copy is. Only a copy's detail lines up under an affine map.
A grid search finds a start for that map, and Gauss-Newton steps refine it (Lucas and Kanade, 1981).
Shapes: B pairs, H starts, thumbnails of SIDE x SIDE.
"""

import math
from functools import cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

SIDE = 64
FINE_SIDE = 256
_CENTRE = 0.8  # of the inner image is compared, since turning it has spoiled its corners
_SCALES = (0.5, 0.6, 0.72, 0.85, 1.0)
_MOST_STRETCH = 1.7
_DEGREES = (-11, 0, 11)
_SHIFT = 0.07  # between two starts, of the outer image's side
_LEAST_ROUGH_MATCH = 0.6
_STEPS = ((8, 3), (16, 5), (32, 4))  # at each size of patch
_LEAST_DETAIL_MATCH = 0.9
_MOST_LOCAL_ERROR = 1.0  # in the worst small block of detail, against the detail's usual strength
_MOST_COLOUR_ERROR = 0.04
_LEAST_FINE_MATCH = 0.9
_LEAST_AREA = 0.15


class Alignment(NamedTuple):
    is_copy: Tensor  # [B]
    maps: Tensor  # [B,2,3] from the inner image's centre into the outer image

    @property
    def area(self) -> Tensor:
        """[B] the fraction of the outer image that the inner one shows."""
        return self.maps[:, :, :2].det().abs() / _CENTRE**2


def align(outer: Tensor, inner: Tensor) -> Alignment:
    """Both are [B,3,SIDE,SIDE] from 0 to 1."""
    maps, matches = _search(outer.mean(1, keepdim=True), inner.mean(1, keepdim=True))
    result = Alignment(torch.zeros(len(outer), dtype=torch.bool), maps)
    if not (is_likely := matches >= _LEAST_ROUGH_MATCH).any():
        return result
    outer = outer[is_likely]
    inner = inner[is_likely]
    maps = maps[is_likely]
    for size, steps in _STEPS:
        maps = _refined(outer.mean(1, keepdim=True), _centre(inner.mean(1, keepdim=True), size), maps, steps)
    size = _STEPS[-1][0]
    theirs = _sampled(_blurred(outer, 0.5), maps, size)
    ours = _centre(inner, size)
    details = [_unit(_detail(patch.mean(1, keepdim=True))) for patch in (theirs, ours)]
    errors = (details[0] - details[1]).square().view(-1, 1, size, size) * size**2
    colours = [F.avg_pool2d(patch / (patch.mean(1, keepdim=True) + 0.2), 8) for patch in (theirs, ours)]
    tints = (colours[0] - colours[0].mean(1, keepdim=True)) - (colours[1] - colours[1].mean(1, keepdim=True))
    result.maps[is_likely] = maps
    result.is_copy[is_likely] = (
        ((details[0] * details[1]).sum(1) >= _LEAST_DETAIL_MATCH)
        & (F.avg_pool2d(errors, 4, 2).amax((1, 2, 3)).sqrt() <= _MOST_LOCAL_ERROR)
        & (tints.square().mean((1, 2, 3)).sqrt() <= _MOST_COLOUR_ERROR)
        & (result.area[is_likely] >= _LEAST_AREA)
    )
    return result


def agree_closely(outer: Tensor, inner: Tensor, rough_map: Tensor, size: int) -> bool:
    """At up to `size` samples a side, where two copies of a form that are filled in differently come apart.

    Both are [FINE_SIDE,FINE_SIDE], in grey.
    """
    outer = outer[None, None]
    inner = inner[None, None]
    maps = rough_map[None]
    for side in (size // 2, size):
        maps = _refined(outer, _centre(inner, side), maps, 3)
    theirs = _sampled(_blurred(outer, 0.25 * FINE_SIDE / size), maps, size)
    details = [_unit(_detail(patch)) for patch in (theirs, _centre(inner, size))]
    return bool((details[0] * details[1]).sum() >= _LEAST_FINE_MATCH)


@cache
def _starts() -> Tensor:
    """[H,2,3]: each maps the inner image's centre, from -1 to 1, into the outer image."""
    maps = []
    for across, down, degrees in product(_SCALES, _SCALES, _DEGREES):
        if max(across / down, down / across) <= _MOST_STRETCH:
            cos, sin = (_CENTRE * function(math.radians(degrees)) for function in (math.cos, math.sin))
            shifts = (
                torch.linspace(side - 1, 1 - side, 1 + round((1 - side) / _SHIFT)).tolist() for side in (across, down)
            )
            maps += [[[across * cos, -down * sin, x], [across * sin, down * cos, y]] for x, y in product(*shifts)]
    return torch.tensor(maps)


@cache
def _windows() -> Tensor:
    """[H*64,256]: from an image of 16 x 16 to each start's patch of 8 x 8, which is linear."""
    pixels = torch.eye(256).view(1, 256, 16, 16)
    grid = F.affine_grid(_starts(), [len(_starts()), 1, 8, 8], align_corners=False).view(1, -1, 64, 2)
    return F.grid_sample(pixels, grid, padding_mode="border", align_corners=False)[0].flatten(1).T.to_sparse()


def _search(outer: Tensor, inner: Tensor) -> tuple[Tensor, Tensor]:
    """The best start for each pair, mirrored or not, and its correlation."""
    windows = (_windows() @ F.avg_pool2d(outer, SIDE // 16).flatten(1).T).view(-1, 64, len(outer))  # [H,64,B]
    spreads = (windows - windows.mean(1, keepdim=True)).square().sum(1).sqrt() + 1e-3
    patch = _centre(inner, 8)
    correlations = [(windows * _unit(either).T).sum(1) / spreads for either in (patch, patch.flip(3))]
    matches, best = torch.cat(correlations).max(0)
    maps = _starts()[best % len(windows)]
    maps[best >= len(windows), :, 0] *= -1
    return maps, matches


def _refined(outer: Tensor, patch: Tensor, maps: Tensor, steps: int) -> Tensor:
    size = patch.shape[2]
    smooth = _blurred(outer, 0.25 * outer.shape[2] / size)
    down, across = torch.gradient(smooth, spacing=2 / outer.shape[2], dim=(2, 3))
    layers = torch.cat([smooth, across, down], dim=1)
    places = F.affine_grid(torch.eye(2, 3)[None], [1, 1, size, size], align_corners=False).view(-1, 2)
    places = F.pad(places, (0, 1), value=1.0)  # [P,3]
    wanted = _unit(patch)
    for _ in range(steps):
        sampled = _sampled(layers, maps, size).flatten(2)  # [B,3,P]
        spread = (sampled[:, 0] - sampled[:, 0].mean(1, keepdim=True)).norm(dim=1) + 1e-3
        jacobian = (sampled[:, 1:, None] * places.T).flatten(1, 2) / spread[:, None, None]  # [B,6,P]
        jacobian = jacobian - jacobian.mean(2, keepdim=True)
        errors = wanted - _unit(sampled[:, 0])
        step = torch.linalg.solve(jacobian @ jacobian.mT + 0.02 * torch.eye(6), jacobian @ errors[:, :, None])
        maps = maps + step.view(-1, 2, 3).clamp(-0.1, 0.1)
    return maps


def _centre(images: Tensor, size: int) -> Tensor:
    maps = (_CENTRE * torch.eye(2, 3)).expand(len(images), 2, 3)
    return _sampled(_blurred(images, 0.35 * images.shape[2] / size), maps, size)


def _sampled(images: Tensor, maps: Tensor, size: int) -> Tensor:
    grid = F.affine_grid(maps, [len(images), 1, size, size], align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _blurred(images: Tensor, sigma: float) -> Tensor:
    places = torch.arange(images.shape[2])
    kernel = (-((places[:, None] - places) / sigma).square() / 2).softmax(1)
    return kernel @ images @ kernel.T


def _detail(patches: Tensor) -> Tensor:
    return _blurred(patches, 0.6) - _blurred(patches, 2.5)


def _unit(patches: Tensor) -> Tensor:
    flat = patches.flatten(1)
    return F.normalize(flat - flat.mean(1, keepdim=True), dim=1, eps=1e-3)
