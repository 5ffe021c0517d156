"""Multi-label scores: each label is judged by how far it stands out among common nouns.

A softmax model has no absolute scale for one cosine, and SigLIP's own sigmoid is made for whole captions: it gives most
true one-word labels far less than a half. The constants were chosen on Flickr8k's and RSICD's validation sets.
"""

import numpy as np
from numpy.typing import NDArray

from diptych.metrics.ranks import Embeddings

_KINDS = {
    "person": "man woman child baby crowd",
    "animal": "dog cat horse cow sheep bird fish insect reptile monkey bear lion rabbit",
    "plant": "tree flower grass leaf",
    "landscape": "forest mountain beach sea river field desert snow",
    "building": "house tower stadium shop",
    "vehicle": "car truck bus train bicycle motorcycle boat aeroplane",
    "furniture": "table chair bed sofa lamp",
    "container": "bottle cup bowl box bag",
    "garment": "shirt dress shoe hat",
    "food": "fruit vegetable bread meat cake",
    "machine": "phone computer camera clock",
}
_OTHERS = """face hand rock sky road bridge city room kitchen garden door window fence book screen ball toy guitar knife
tool jewellery drink sign text logo map chart painting cartoon pattern statue fire"""
NOUNS = [*_KINDS, *" ".join(_KINDS.values()).split(), *_OTHERS.split()]
# For a kind, the places of its members among the nouns. For a member, those of the others.
_KIN = {
    noun: [NOUNS.index(other) for other in members.split() if other != noun]
    for kind, members in _KINDS.items()
    for noun in (kind, *members.split())
}

# Cosines between names, after subtracting the nouns' mean embedding.
_SYNONYM = 0.7
_RELATED = 0.4
# The sigmoid that turns a z-score among an image's cosines into a label's score.
_THRESHOLD = 2.0
_SLOPE = 2.0
_RIVALRY = 0.5
_BONUS_FOR_PEOPLE = 0.75  # A photo is known by what its people do, so they stand out less than any other kind.


def tag_scores(images: Embeddings, classes: Embeddings, nouns: Embeddings) -> NDArray[np.float64]:
    """[images,classes] from 0 to 1. `nouns` are the embeddings of `NOUNS`. No class affects another's score."""
    cosines = (images @ nouns.T).astype(np.float64)
    mean = cosines.mean(1, keepdims=True)
    std = cosines.std(1, keepdims=True) + 1e-9
    class_z = (images @ classes.T - mean) / std
    noun_z = (cosines - mean) / std
    centred_classes = _unit(classes - nouns.mean(0))
    centred_nouns = _unit(nouns - nouns.mean(0))
    for label, similarity in enumerate(centred_classes @ centred_nouns.T):
        nearest = NOUNS[similarity.argmax()]
        if similarity.max() < _RELATED or nearest not in _KIN:
            continue
        label_z = class_z[:, label]
        best_kin_z = noun_z[:, _KIN[nearest]].max(1)
        if nearest in _KINDS and similarity.max() >= _SYNONYM:
            # Captions seldom say "person" of a child, so the members speak for their kind.
            bonus = _BONUS_FOR_PEOPLE if nearest == "person" else 0.0
            class_z[:, label] = np.maximum(label_z, best_kin_z) + bonus
        else:
            # "Cat" stands out on a dog, too, but less than "dog" does.
            class_z[:, label] = label_z - _RIVALRY * np.maximum(best_kin_z - label_z, 0)
    return np.asarray(np.exp(-np.logaddexp(0, _SLOPE * (_THRESHOLD - class_z))))


def _unit(embeddings: Embeddings) -> Embeddings:
    return np.asarray(embeddings / (np.linalg.norm(embeddings, axis=1, keepdims=True) + 1e-12))
