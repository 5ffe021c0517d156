"""The images of a reply: found in an index, or generated."""

import numpy as np
from torch import Tensor

from diptych.data.media.images import UnreadableImageError, as_image_ref
from diptych.errors import InputError
from diptych.indexing.store import Index, Selection
from diptych.methods.ground.config import OF_PAINTING, ReplyOptions
from diptych.methods.ground.inference import GroundedInference
from diptych.shared.chat.messages import Shown


class Gallery:
    def __init__(self, model: GroundedInference, index: Index | None, options: ReplyOptions) -> None:
        """Refuses options that the model or the index cannot follow."""
        self._model = model
        self._index = index
        self._options = options
        self.retrieves = index is not None and options.source != "generate"
        self.paints = model.painter is not None and options.source != "retrieve"
        options.require("there is no --index", index is not None, "top", "where")
        options.require("the model has no painter", model.painter, *OF_PAINTING)
        options.require("nothing is sampled or painted", options.sample or self.paints, "seed")
        if index is not None:
            index.manifest.require(model.fingerprint, index.folder)
            index.sql_for(Selection(options.where))
        wants_images = (
            options.picture == "force" or options.source != "auto" or options.boost != 1 or options.max_pictures > 1
        )
        if wants_images and not (self.retrieves or self.paints):
            if not model.script.block:
                need = "a model with IMG tokens"
            elif options.source == "generate":
                need = "a model that was trained with --painter"
            else:
                need = "an --index"
            raise InputError(f"Showing an image takes {need}.")

    @property
    def shows(self) -> bool:
        return self._options.picture != "forbid" and (self.retrieves or self.paints)

    def images_for(
        self, states: Tensor, shown_keys: set[str], random: np.random.Generator, notes: list[str]
    ) -> list[Shown]:
        """`states` [1,K,D] are those of an IMG block. No image is found that has one of `shown_keys`."""
        query = self._model.queries(states)[0].numpy()
        images = self._retrieved(query, shown_keys, notes) if self.retrieves else []
        if images and (not self.paints or self._prefers_retrieval(states, images[0].score)):
            return images
        if self.paints:
            return self._painted(states, query, random, notes)
        notes.append("The index has no image left to show.")
        return []

    def _prefers_retrieval(self, states: Tensor, best_score: float) -> bool:
        network = self._model.network
        if network.config.has_decision_head:
            return bool(network.prefers_retrieval(states))
        return network.config.threshold is None or best_score >= network.config.threshold

    def _painted(self, states: Tensor, query: np.ndarray, random: np.random.Generator, notes: list[str]) -> list[Shown]:
        """The best of the candidates that the safety checker has passed."""
        options = self._options
        seeds = random.integers(2**63, size=options.candidates).tolist()
        candidates = self._model.paint(states.expand(len(seeds), -1, -1), seeds, options)
        passed = [image for image in candidates if image is not None]
        if not passed:
            notes.append(
                "The painter's safety checker blacked out the generated image, so none is shown. "
                "Try other words, or another --seed."
            )
            return []
        scores = self._model.embed_images(passed) @ query
        return [Shown(None, float(scores.max()), {}, passed[scores.argmax()])]

    def _retrieved(self, query: np.ndarray, shown_keys: set[str], notes: list[str]) -> list[Shown]:
        """The best matches whose content is new to the conversation, and that can still be read."""
        index = self._index
        options = self._options
        retrieved = list[Shown]()
        assert index is not None
        skipped = set(shown_keys)
        while len(retrieved) < options.top:
            hits = index.search(
                query, options.top - len(retrieved), Selection(options.where), lambda hit: hit.key in skipped
            )
            if not hits:
                break
            for hit in hits:
                try:
                    if hit.key not in skipped and (image := as_image_ref(hit.content)).key not in skipped:
                        retrieved.append(Shown(hit.image, hit.score, hit.columns, image, hit.key))
                except UnreadableImageError as error:
                    notes.append(f"{hit.image} is left out: {error.reason}. Run `diptych index` again.")
                skipped.add(hit.key)
        return retrieved
