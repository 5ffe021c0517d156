"""A map of a collection: t-SNE (van der Maaten and Hinton, 2008) of some landmarks, and the other images near them.

Shapes: N images, L landmarks.
"""

import numpy as np
from numpy.typing import NDArray

from diptych.metrics.ranks import Embeddings

Points = NDArray[np.float32]  # [N,2]
_LANDMARKS = 1000
_PERPLEXITY = 30
_STEPS = 300
_EXAGGERATED_STEPS = 80
_EXAGGERATION = 8
_NEIGHBOURS = 4
_ROWS_AT_ONCE = 4096
_MARGIN = 0.03


def lay_out(embeddings: Embeddings) -> Points:
    """Between 0 and 1, and always the same for the same embeddings. The first ones are the landmarks."""
    if len(embeddings) < 3:
        return np.linspace((0.25, 0.5), (0.75, 0.5), len(embeddings), dtype=np.float32)
    landmarks = embeddings[:_LANDMARKS]
    fixed = _tsne(landmarks)
    starts = range(len(landmarks), len(embeddings), _ROWS_AT_ONCE)
    others = (_placed(embeddings[start : start + _ROWS_AT_ONCE] @ landmarks.T, fixed) for start in starts)
    points = np.concatenate([fixed, *others])
    fractions = (points - points.min(0)) / np.maximum(np.ptp(points, axis=0), 1e-9)
    return (_MARGIN + (1 - 2 * _MARGIN) * fractions).astype(np.float32)


def _tsne(embeddings: Embeddings) -> Points:
    affinities = _affinities(np.maximum(2 - 2 * embeddings @ embeddings.T, 0))
    centred = embeddings - embeddings.mean(0)
    points = np.linalg.eigh(centred @ centred.T)[1][:, -2:] * np.float32(1e-2)  # the first principal components
    velocity = np.zeros_like(points)
    for step in range(_STEPS):
        exaggeration = _EXAGGERATION if step < _EXAGGERATED_STEPS else 1
        squares = np.square(points).sum(1)
        kernel = 1 / (1 + squares[:, None] + (squares - 2 * points @ points.T))
        np.fill_diagonal(kernel, 0)
        forces = (exaggeration * affinities - kernel / kernel.sum()) * kernel
        gradient = forces.sum(1, keepdims=True) * points - forces @ points
        velocity = 0.7 * velocity - len(points) / exaggeration * gradient  # Belkina et al., 2019
        points = points + velocity
    return points


def _affinities(distances: Embeddings) -> Embeddings:
    """[L,L]. Each row's sharpness is found by bisection, so that it has the wanted perplexity."""
    entropy = np.log(min(_PERPLEXITY, len(distances) / 2))
    np.fill_diagonal(distances, 1e6)
    distances -= distances.min(1, keepdims=True)
    low = np.full((len(distances), 1), -3, np.float32)
    high = np.full_like(low, 12)
    for _ in range(14):
        middle = (low + high) / 2
        logits = np.maximum(-np.exp(middle) * distances, -60)
        weights = np.exp(logits)
        total = weights.sum(1, keepdims=True)
        is_too_flat = np.log(total) - (weights * logits).sum(1, keepdims=True) / total > entropy
        low = np.where(is_too_flat, middle, low)
        high = np.where(is_too_flat, high, middle)
    weights /= total
    return (weights + weights.T) / (2 * len(weights))


def _placed(cosines: Embeddings, landmarks: Points) -> Points:
    """From cosines [n,L]. A landmark far from the nearest one counts little, or images would fall between clusters."""
    rows = np.arange(len(cosines))
    nearest = np.empty((len(cosines), _NEIGHBOURS), np.int64)
    likeness = np.empty(nearest.shape, np.float32)
    for rank in range(_NEIGHBOURS):
        nearest[:, rank] = cosines.argmax(1)
        likeness[:, rank] = cosines[rows, nearest[:, rank]]
        cosines[rows, nearest[:, rank]] = -1
    places = landmarks[nearest]
    weights = 1 / (1 + np.square(places - places[:, :1]).sum(2) / 9) / np.square(1.001 - likeness)
    return (weights[..., None] * places).sum(1) / weights.sum(1, keepdims=True)
