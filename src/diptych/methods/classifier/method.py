"""`diptych train classifier`: embed once, choose among heads on held-out images, and fit on everything."""

from dataclasses import replace
from math import comb
from pathlib import Path

import torch
from torch import Tensor

from diptych import console
from diptych.data.dataset import Dataset
from diptych.data.media.value_ranges import fit_range
from diptych.data.splits.groups import copies_among, units_of
from diptych.data.splits.holdout import FEWEST_PER_SIDE
from diptych.data.text.templates import resolve_templates
from diptych.distributed import current_world
from diptych.engine.frozen_encoder import fingerprint_of
from diptych.engine.reuse import reusing
from diptych.engine.timing import fastest_of
from diptych.evaluation.distributed import DistributedEmbedder
from diptych.evaluation.remembering import RememberingEmbedder
from diptych.evaluation.verdict import Change
from diptych.files import digest
from diptych.forgetting.drift import drift, probe
from diptych.methods.classifier.config import ClassifierOptions
from diptych.methods.classifier.data import (
    MOST_CROSS_VALIDATED,
    count_multi_labelled,
    is_multi_label,
    read_labelled_splits,
    trained_classes,
)
from diptych.methods.classifier.evaluation import ClassifierEvaluator, ZeroShot, cross_validated_change
from diptych.methods.classifier.examples import Examples, label_table
from diptych.methods.classifier.folder import ClassifierConfig, ClassifierParts, save_classifier, with_range
from diptych.methods.classifier.folds import ALWAYS_TRAINED, FOLDS, deal_folds
from diptych.methods.classifier.observing import VIEWS, Observed, Observer
from diptych.methods.classifier.selection import Classifier, Selection
from diptych.methods.classifier.summary import (
    classifier_notes,
    classifier_plan,
    classifier_result,
    describe_choice,
)
from diptych.models.class_head import ClassHead
from diptych.models.copies import weight_bytes
from diptych.models.encoder import Encoder, Pretrained
from diptych.models.hub import is_local, pinned
from diptych.training.card import ModelCard, classifier_card
from diptych.training.costs import Estimate
from diptych.training.method import DirectMethod, Outcome
from diptych.training.run import Run
from diptych.training.splits import DatasetSplits

_MOST_WITH_VIEWS = 1000  # images
_MOST_A_CLASS_WITH_VIEWS = 16
_FEWEST_A_CLASS_TO_TUNE = 4
_IMAGES_TIMED = 8
_PRODUCTS_IN_A_FIT = 140  # of all embeddings with a head's matrix
_AGAINST_DRIFT = "--no-tune-pooling leaves the encoder as it is."


class ClassifierMethod(DirectMethod[ClassifierOptions]):
    splits: DatasetSplits
    _parts: ClassifierParts

    def __init__(self, requested: ClassifierOptions, run: Run) -> None:
        super().__init__(requested, run)
        self.splits, self._holdout = read_labelled_splits(requested)
        self._classes = trained_classes(self.splits)
        self._base = run.models.dual_encoder(str(requested.encoder))
        self._fingerprint = fingerprint_of(self._base)
        has_range = self._base.model.config.image.preprocess.value_range is not None
        self._value_range = None if has_range else fit_range(self.splits.train.images)
        model = with_range(self._base.model, self._value_range).requires_grad_(False)
        self._encoder = Encoder(Pretrained(model, self._base.tokenizer), run.runtime, requested.workers)
        self._templates = resolve_templates(requested.templates) if requested.templates else self._encoder.templates

    def fingerprints(self) -> dict[str, str]:
        return {"the encoder": self._fingerprint, "--templates": digest(*self._templates)}

    def resolve_defaults(self) -> ClassifierOptions:
        train = self.splits.train
        images = len(train.images)
        each = len({(sample.key, sample.label) for sample in train.samples}) / len(self._classes)
        can_tune = self._encoder.model.image.last_matrix is not None
        self.requested.require(
            "the encoder's head has no matrix", can_tune or not self.requested.tune_pooling, "tune_pooling"
        )
        options = self.requested.replace(holdout=self._holdout).with_defaults(
            multi_label=is_multi_label(train),
            views=images <= _MOST_WITH_VIEWS and each <= _MOST_A_CLASS_WITH_VIEWS,
            tune_pooling=can_tune and images <= MOST_CROSS_VALIDATED and each >= _FEWEST_A_CLASS_TO_TUNE,
        )
        if options.precision == "auto" and all(current_world().gather(self._encoder.suits_int8(texts_too=False))):
            return options.replace(precision="int8")
        return options

    def describe(self, options: ClassifierOptions) -> dict[str, str]:
        if not options.multi_label and (count := count_multi_labelled(self.splits.train)):
            self.note(
                f"Of the images, {count:,} have several labels, of which any counts as right. "
                "With --multi-label, the model gives each image all that fit."
            )
        if options.multi_label and self.requested.multi_label is None:
            self.note(
                f"Of the images, {count_multi_labelled(self.splits.train):,} have several labels, so each label is "
                "judged on its own. If they are just filed twice, give --no-multi-label."
            )
        return classifier_plan(options, self.splits, self._classes, self._frozen(options).runtime, self._is_nested)

    def estimate(self, options: ClassifierOptions) -> Estimate:
        encoder = self._frozen(options)
        observer = self._observer(options, encoder)
        train = self.splits.train.images
        held = [] if self._is_nested else self.splits.scored
        missing = observer.count_missing(train, bool(options.views))
        missing += sum(observer.count_missing(part.images, False) for part in held)
        timed = train[:_IMAGES_TIMED]
        seconds = missing * fastest_of(2, lambda: encoder.embed_images(timed)) / len(timed) / current_world().size
        head = torch.ones(len(self._classes), encoder.width)
        rows = torch.ones(min(len(train), 1000), encoder.width)
        product = fastest_of(3, lambda: rows @ head.T) * len(train) / len(rows)
        square = fastest_of(1, lambda: torch.linalg.eigh(torch.randn(encoder.width, encoder.width).double()))
        seconds += self._fits * (1 + bool(options.tune_pooling)) * (_PRODUCTS_IN_A_FIT * product + square)
        name = str(options.encoder)
        memory = (
            encoder.runtime.peak_memory() + 2 * len(train) * (1 + len(VIEWS) * bool(options.views)) * observer.row_bytes
        )
        disk = 2 * head.nbytes + (weight_bytes(name) if is_local(name) else 0)
        return Estimate(self.run.elapsed + seconds, memory, disk, missing * observer.row_bytes * options.feature_cache)

    def fit(self, options: ClassifierOptions, notes: list[str]) -> Outcome:
        splits = self.splits
        train = splits.train
        encoder = self._frozen(options)
        observer = self._observer(options, encoder)
        texts = DistributedEmbedder(observer.plain)
        zero_shot = ZeroShot(encoder, texts, self._classes, self._templates, bool(options.multi_label))

        def examples_of(dataset: Dataset, observed: Observed) -> Examples:
            labels = label_table(dataset, self._classes)
            pooled = observed.pooled if options.tune_pooling else None
            names = torch.from_numpy(zero_shot.names)
            return Examples(observed.views, labels, len(self._classes), bool(options.multi_label), names, pooled)

        examples = examples_of(train, observer.observe(train.images, bool(options.views)))
        parts = [*splits.watch] if self._is_nested else splits.scored
        held = [(part, examples_of(part, observer.observe(part.images))) for part in parts]
        val = next((own for part, own in held if splits.val and part is splits.val[0]), None)
        folds = torch.full((len(examples),), ALWAYS_TRAINED)
        if val is None:
            folds = deal_folds(
                examples, list(units_of(train.samples, copies_among(train.samples)).values()), options.seed
            )
        is_nested = self._is_nested and len(folds[folds != ALWAYS_TRAINED].unique()) >= FEWEST_PER_SIDE
        with console.progress("Fitting", self._fits, "fits") as meter:
            selection = Selection(examples, folds, options.seed, meter.advance)
            chosen = selection.classifier(options.false_rejections, val)
            predicted = selection.nested(options.false_rejections) if is_nested else None
        self._parts = self._parts_of(chosen, options, encoder)
        model = Encoder(self._parts.on(self._base), encoder.runtime, options.workers)
        model.model.requires_grad_(False)

        before = RememberingEmbedder(texts)
        after = RememberingEmbedder(DistributedEmbedder(reusing(model, True) if options.feature_cache else model))
        for part, own in [(train, examples), *held]:
            changed = own.changed(chosen.change).embeddings
            before.know(part.images, own.embeddings.numpy())
            after.know(part.images, changed.numpy())
            if chosen.change is not None:
                observer.remember(model, part.images, changed)
        changes = self._changes(zero_shot, before, after, folds, predicted)
        entries = classifier_result(chosen, self._classes, options)
        if chosen.change is not None:
            entries["drift"] = drift(probe(before), probe(after), _AGAINST_DRIFT)
        notes = [
            *dict.fromkeys([*notes, *splits.notes]),
            *classifier_notes(chosen, options, folds if is_nested else None),
        ]
        facts = {"Chosen": describe_choice(chosen, splits)}
        return Outcome(changes, f"zero-shot with {options.encoder}", notes, entries, facts)

    def card(self) -> ModelCard:
        return classifier_card(self._parts.head)

    def save(self, folder: Path, card: str) -> None:
        save_classifier(folder, self._parts, card, self._base)

    @property
    def _is_nested(self) -> bool:
        """Whether nothing is held out, so that cross-validation has to give the verdict too."""
        return self.splits.test.samples is self.splits.train.samples

    @property
    def _fits(self) -> int:
        return 1 if self.splits.val else 1 + FOLDS + comb(FOLDS, 2) * self._is_nested

    def _frozen(self, options: ClassifierOptions) -> Encoder:
        return self._encoder.with_int8(options.precision == "int8" and self.run.runtime.offers_int8)

    def _observer(self, options: ClassifierOptions, encoder: Encoder) -> Observer:
        # With a range of its own, the classifier sees deep images otherwise than the plain encoder has.
        stored = self.run.models.stored_embeddings(str(options.encoder)) if self._value_range is None else {}
        return Observer(encoder, options.feature_cache, bool(options.views or options.tune_pooling), stored)

    def _parts_of(self, chosen: Classifier, options: ClassifierOptions, encoder: Encoder) -> ClassifierParts:
        name = str(options.encoder)
        config = ClassifierConfig(
            encoder=None if is_local(name) else pinned(name),
            encoder_fingerprint=self._fingerprint,
            width=encoder.width,
            int8_blocks=encoder.int8_blocks[0],
            value_range=self._value_range,
        )
        weight, bias = (values.numpy() for values in chosen.head)
        labels = tuple(self._classes)
        head = ClassHead(labels, weight, bias, bool(options.multi_label), chosen.centres.numpy(), chosen.least_likeness)
        return ClassifierParts(config, head, chosen.change)

    def _changes(
        self,
        zero_shot: ZeroShot,
        before: RememberingEmbedder,
        after: RememberingEmbedder,
        folds: Tensor,
        predicted: tuple[Tensor, Tensor] | None,
    ) -> list[Change]:
        """Without anything held out or `predicted`, the scores are on the training data, and the verdict says so."""
        splits = self.splits
        head = self._parts.head
        changes = []
        if predicted is not None:
            changes.append(
                cross_validated_change(
                    splits.test,
                    (folds != ALWAYS_TRAINED).tolist(),
                    lambda part: zero_shot.score(part, before.embed_images(part.images)),
                    (predicted[0].numpy(), predicted[1].numpy()),
                    head,
                    splits.inherited,
                    splits.group,
                )
            )
            if not splits.watch:
                return changes
            splits = replace(splits, test=splits.watch[0], watch=splits.watch[1:])
        elif self._is_nested:
            self.splits = splits = replace(splits, test=splits.train)
        evaluator = ClassifierEvaluator(splits, zero_shot, before, after, head, self._templates)
        with console.silenced():
            evaluator.score_before()
        return changes + evaluator.score_result()
