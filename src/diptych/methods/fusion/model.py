"""A network with whatever gives it regions: the object that `diptych.load` returns for a fusion model."""

import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from diptych import console
from diptych.data.dataset import Dataset, Sample
from diptych.data.details import MOST_CHOICES, Details
from diptych.data.media.images import ImageLike, ImageRef, as_image_ref, is_video
from diptych.data.questions.cells import boxes_in
from diptych.data.questions.reading import Stores
from diptych.data.questions.region_stores import Floats
from diptych.data.rows import BadCellError, clean
from diptych.engine.feature_cache import FeatureCache
from diptych.engine.frozen_encoder import FrozenEncoder
from diptych.errors import InputError
from diptych.evaluation.answers import Prediction, score_answers
from diptych.evaluation.scores import Embedder, Scores
from diptych.methods.fusion.answering import predict
from diptych.methods.fusion.config import QuestionOptions
from diptych.methods.fusion.dataset import FusionDataset
from diptych.methods.fusion.detector import Detector
from diptych.methods.fusion.folder import FusionParts
from diptych.methods.fusion.predicting import pair_scores
from diptych.methods.fusion.regions import EncodedRegions, NoRegions, RegionSource, StoredRegions, Withheld
from diptych.methods.fusion.reranking import Protocol, Shortlists, score_shortlists, shortlists, with_logits
from diptych.methods.fusion.shape import FUSION
from diptych.methods.fusion.vocabulary import Vocabulary
from diptych.models.runtime import Runtime


class Fusion:
    """Reads an image and a text together. `task`, `answers`, `ask` and `match` are public."""

    KIND = FUSION

    def __init__(
        self, parts: FusionParts, runtime: Runtime, encoder: FrozenEncoder | None, detector: Detector | None
    ) -> None:
        self.network = parts.network.to(runtime.device)
        self.runtime = runtime
        self.encoder = encoder
        self.detector = detector
        self.vocabulary = Vocabulary(parts.tokenizer, parts.network.config.words)
        self.origin = ""  # the name that it was loaded by

    @property
    def task(self) -> str:
        return self.network.config.task

    @property
    def answers(self) -> list[str]:
        """The answers, or a classifier's labels, that the model can give."""
        return list(self.network.config.answers)

    def ask(self, image: ImageLike, text: str, **options: Any) -> list[tuple[str, float]]:
        """The best answers with their confidence. `options` are flags of `diptych ask`, such as `choices` and `top`."""
        if self.network.config.regions.source == "stored":
            raise InputError("This model takes precomputed regions. Use diptych.ask(model, image, text, regions=...).")
        return self.answer(image_ref_of(image), text, QuestionOptions.parse(options)).best

    def match(self, images: Iterable[ImageLike], texts: Iterable[str]) -> Floats:
        """[images,texts] logits, which are above 0 for a match."""
        if isinstance(images, str | os.PathLike | Image.Image) or isinstance(texts, str):
            raise InputError("match takes two lists. For one pair, pass [image] and [text].")
        self.require_matching("The model")
        image_refs = list(map(image_ref_of, images))
        written = list(map(_text, texts))
        if not image_refs or not written:
            return np.zeros((len(image_refs), len(written)), np.float32)
        samples = [Sample(image, written[0]) for image in image_refs]
        samples += [Sample(image_refs[0], text) for text in written]
        of_image, of_text = np.divmod(np.arange(len(image_refs) * len(written)), len(written))
        dataset = self.dataset(samples, self.regions())
        logits = pair_scores(self.network, self.runtime, dataset, len(image_refs) + of_text, of_image)
        return logits.reshape(len(image_refs), -1)

    def answer(self, image: ImageRef, text: str, options: QuestionOptions, stores: Stores | None = None) -> Prediction:
        config = self.network.config
        options.require("the model was not trained on multiple choice", config.task == "choice", "choices")
        options.require("the model was trained without given boxes", config.regions.given_boxes, "boxes")
        if config.task == "choice" and not 2 <= len(options.choices) <= MOST_CHOICES:
            raise InputError("This model chooses among given answers. Give two or more, each with --choices.")
        try:
            boxes = boxes_in(options.boxes or "")
        except BadCellError as error:
            raise InputError(f"--boxes {error}.") from error
        details = Details(
            choices=tuple((_text(choice),) for choice in options.choices),
            knowledge=(_text(options.knowledge),) if options.knowledge else (),
            graph=options.graph,
            boxes=boxes,
        )
        if not _text(text) and config.task != "classify":
            raise InputError("The text is empty.")
        dataset = self.dataset([Sample(image, _text(text), details=details)], self.regions(stores))
        self.warn_of_rows(dataset, "the question")
        return self.predict(dataset, options.top)[0]

    def warn_of_rows(self, dataset: FusionDataset, name: str) -> None:
        config = self.network.config.regions
        has_boxes = any(sample.details.boxes for sample in dataset.samples)
        if config.given_boxes and not has_boxes:
            console.warn(f"The model was trained with given boxes, and {name} has none.")
        if has_boxes and not config.given_boxes and config.source == "encoder":
            console.warn(f"The model was trained without given boxes, so those of {name} are not used.")
        if cut := sum(map(self.vocabulary.is_cut, dataset.examples)):
            limit = self.vocabulary.config.rules.max_length
            console.warn(f"The texts of {console.counted(cut, 'row')} are cut to {limit} tokens.")

    @property
    def can_match(self) -> bool:
        return bool({"rank", "match"} & set(self.network.config.heads))

    def require_matching(self, name: object) -> None:
        if not self.can_match:
            raise InputError(f"{name} has not learned to match. Train with --task match, or pre-train with itm.")

    def regions(self, stores: Stores | None = None, cache: FeatureCache | None = None) -> RegionSource:
        config = self.network.config.regions.model_copy(update={"classes": 0})
        if config.source == "none":
            return NoRegions()
        if (config.source == "stored") != bool(stores):
            raise InputError(
                "--regions would have no effect: this model finds its own."
                if stores
                else "This model was trained on precomputed regions. Give them as --regions."
            )
        if stores:
            return StoredRegions(stores, like=config)
        assert self.encoder is not None
        return EncodedRegions(self.encoder, self.detector, config, cache)

    def dataset(self, samples: Sequence[Sample], source: RegionSource) -> FusionDataset:
        return FusionDataset(samples, self.vocabulary, source, self.network.config)

    def predict(self, dataset: FusionDataset, top: int = 1, every_rationale: bool = False) -> list[Prediction]:
        if self.task == "pretrain":
            self.require_matching("The model")
        return predict(self.network, self.runtime, dataset, top, every_rationale)

    def score_answers(self, dataset: Dataset, predictions: Sequence[Prediction]) -> Scores:
        return score_answers(self.network.config.task, dataset, predictions, self.answers, self.vocabulary.shown)

    def score_without_images(self, dataset: Dataset, source: RegionSource) -> Scores:
        """With average features in every region."""
        withheld = Withheld(source, self.network.regions.mean.cpu().numpy())
        return self.score_answers(dataset, self.predict(self.dataset(dataset.samples, withheld)))

    def shortlists(
        self,
        dataset: Dataset,
        fusion_dataset: FusionDataset,
        protocol: Protocol,
        count: int,
        first_stage: Embedder | None,
    ) -> list[Shortlists]:
        lists = shortlists(dataset, protocol, count, first_stage)
        return with_logits(lists, partial(pair_scores, self.network, self.runtime, fusion_dataset), protocol)

    def score_ranks(self, dataset: Dataset, lists: Sequence[Shortlists], weight: float) -> Scores:
        return score_shortlists(dataset, lists, weight, self.shown)

    def shown(self, sample: Sample) -> str:
        return self.vocabulary.shown(sample.details.text or (sample.caption,))


def _text(text: object) -> str:
    if not isinstance(text, str):
        raise InputError(f"A text must be a string, not {type(text).__name__}.")
    return clean(text)


def image_ref_of(image: ImageLike) -> ImageRef:
    if is_video(image):
        raise InputError(f"A fusion model takes images, and {image} is a video.")
    return as_image_ref(image)
