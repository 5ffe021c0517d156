"""What a run loads before it trains: its backbone, and the frozen models or stores that give it regions."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from diptych.data.dataset import Sample
from diptych.data.questions.answers import read_answer_list
from diptych.data.questions.reading import Stores, is_text_store
from diptych.data.questions.region_stores import CountRule, RegionStore
from diptych.data.questions.text_store import store_tokens
from diptych.data.sources.names import Source
from diptych.data.text.tokenizer import Tokenizer
from diptych.engine.frozen_encoder import FrozenEncoder
from diptych.errors import InputError
from diptych.files import digest
from diptych.methods.fusion.backbones import Backbone, first_layers, from_bert, from_checkpoint, from_scratch
from diptych.methods.fusion.config import DEFAULT_BERT, FusionOptions
from diptych.methods.fusion.detector import Detector
from diptych.methods.fusion.folder import FusionParts
from diptych.methods.fusion.region_classes import ClassNames, read_region_classes
from diptych.methods.fusion.regions import StoredRegions
from diptych.methods.fusion.shape import RegionConfig
from diptych.models.config import DEFAULT_MODEL
from diptych.models.dual_encoder import hash_weights
from diptych.models.hub import pinned
from diptych.models.runtime import Runtime


@dataclass(frozen=True)
class BaseModels:
    backbone: Backbone
    name: str  # of the backbone
    stores: Stores
    encoder: FrozenEncoder | None
    detector: Detector | None
    frozen_names: dict[str, str]  # of these two, with a revision or as a path
    soft_labels: RegionStore | None
    class_names: ClassNames | None
    answers: list[str] | None

    @classmethod
    def load(
        cls,
        options: FusionOptions,
        earlier: FusionParts | None,
        stores: Stores,
        runtime: Runtime,
        open_encoder: Callable[[str], FrozenEncoder],
    ) -> "BaseModels":
        backbone, name = _backbone(options, earlier)
        if options.from_layers is not None:
            backbone = first_layers(backbone, options.from_layers, options.depth)
        tokenizer = backbone.tokenizer
        if tokenizer is not None and not (tokenizer.rules.start_ids and tokenizer.rules.end_ids):
            raise InputError("This tokenizer puts no start and end tokens around a text. Take BERT's or XLM-R's.")
        for source in (*options.data, *options.val, *options.watch, options.test):
            check_text_store(source, tokenizer)
        inherited = earlier.network.config.regions if earlier else None
        names = {}
        if not (options.blind or options.is_stored):
            names["encoder"] = options.encoder or (inherited and inherited.encoder) or DEFAULT_MODEL
            if detector_name := options.detector or (inherited and inherited.detector):
                names["detector"] = detector_name
        detector = Detector(names["detector"], runtime) if "detector" in names else None
        classes = None if options.region_classes is None else read_region_classes(Path(options.region_classes))
        return cls(
            backbone,
            name,
            stores,
            open_encoder(names["encoder"]) if names else None,
            detector,
            {role: pinned(model_name) for role, model_name in names.items()},
            None if options.soft_labels is None else RegionStore(Path(options.soft_labels), CountRule()),
            classes or ({"": detector.names} if detector else None),
            None if options.answers is None else read_answer_list(options.answers),
        )

    def fingerprints(self) -> dict[str, str]:
        return {
            "the starting model": hash_weights(self.backbone.weights),
            "the tokenizer": digest(self.backbone.tokenizer.vocabulary if self.backbone.tokenizer else b""),
            "the encoder": self.encoder.fingerprint if self.encoder else "",
            "the detector": self.detector.fingerprint if self.detector else "",
            "the stored regions": digest(self.stores.detected.fingerprint, self.stores.given.fingerprint),
            "--soft-labels": digest(*self.soft_labels.keys if self.soft_labels else ()),
            "--region-classes": digest(repr(self.class_names)),
            "--answers": digest(*self.answers or ()),
        }

    def regions_like(self, options: FusionOptions, first: Sample) -> RegionConfig:
        """With as many classes as are at hand. `first` tells what the stores hold."""
        rule = rule_of(options, self.backbone.earlier.regions if self.backbone.earlier else None)
        named = len(next(iter(self.class_names.values()))) if self.class_names else 0
        if options.blind:
            return RegionConfig(source="none", width=1)
        if self.encoder is None:
            (regions,) = StoredRegions(self.stores, self.soft_labels).of([first])
            classes = 0 if regions.classes is None else regions.classes.shape[1]
            config = RegionConfig(source="stored", width=regions.features.shape[1], rule=rule, classes=classes)
        else:
            foreground = len(self.detector.names) if self.detector else named
            config = RegionConfig(
                source="encoder",
                width=self.encoder.width,
                encoder_fingerprint=self.encoder.fingerprint,
                grid=options.grid or 0,
                given_boxes=bool(options.given_boxes),
                has_detector=self.detector is not None,
                rule=rule,
                classes=1 + foreground if self.detector or named else 0,
                **self.frozen_names,
            )
        if named and named + 1 != config.classes:
            has = f"{config.classes - 1:,} beside the background" if config.classes else "none"
            raise InputError(f"{options.region_classes} names {named:,} classes, and the regions have {has}.")
        return config


def rule_of(options: FusionOptions, earlier: RegionConfig | None) -> CountRule:
    return options.count_rule(earlier.rule if earlier else CountRule())


def check_text_store(source: Source, tokenizer: Tokenizer | None) -> None:
    """Its tokens mean nothing to a model with another vocabulary."""
    if not is_text_store(source):
        return
    stored = store_tokens(Path(source))
    if tokenizer is None or (stored.start, stored.end) != (tokenizer.rules.start_ids[0], tokenizer.rules.end_ids[-1]):
        raise InputError(f"{source} holds the tokens of {stored.name or 'another tokenizer'}. Start from that one.")
    if stored.size is not None and abs(stored.size - tokenizer.size) > 100:
        raise InputError(f"{source} has {stored.size:,} tokens ({stored.name}), and the model {tokenizer.size:,}.")


def _backbone(options: FusionOptions, earlier: FusionParts | None) -> tuple[Backbone, str]:
    if earlier is not None:
        config = earlier.network.config
        weights = dict(earlier.network.state_dict())
        backbone = Backbone(config.transformer, weights, earlier.tokenizer, config.words.norm_eps, config)
        return backbone, str(options.from_)
    if options.from_ is not None:
        return from_checkpoint(Path(options.from_), options.bert, options.rename_key), options.from_
    if options.arch is not None:
        return from_scratch(options), "scratch"
    named = (store_tokens(Path(source)).name for source in options.data if is_text_store(source))
    name = options.bert or next(named, None) or DEFAULT_BERT
    return from_bert(name, options), name
