"""What a run loads before it trains, and the shape and options that follow from that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from diptych import console
from diptych.data.dataset import Dataset
from diptych.data.text.tidying import tidy
from diptych.engine.feature_cache import FeatureCache
from diptych.engine.frozen_encoder import FrozenEncoder
from diptych.errors import InputError
from diptych.files import digest
from diptych.methods.ground.config import OF_A_MAPPER, OF_A_TEXT_LM, OF_GENERATION, OF_RETRIEVAL, GroundOptions
from diptych.methods.ground.decision_files import Decision, read_decisions
from diptych.methods.ground.language import LanguageModel
from diptych.methods.ground.network import GroundNetwork
from diptych.methods.ground.opening import SightedLanguageModel, is_sighted, open_language_model
from diptych.methods.ground.painter import condition_width, import_diffusers, locate_painter
from diptych.methods.ground.shape import ENCODER, LM, PAINTER, TARGET_ENCODER, GroundConfig, HeadConfig, MapperConfig
from diptych.methods.ground.targets import TargetEncoder
from diptych.models.config import DEFAULT_MODEL
from diptych.models.dual_encoder import hash_weights
from diptych.models.hub import pinned
from diptych.models.runtime import Runtime

_USUAL_IMG_TOKENS = 8
_USUAL_FIT_ROWS = 6000
_SIGHTED_FIT_ROWS = 12_000  # Its heads read more states.
_POOLED_DEPTHS = (0, 1 / 3, 2 / 3, 1)
_FIT_ROWS_A_MINUTE = 200  # a tenth of a slow CPU's time
_TEXTS_MEASURED = 20_000
_ACTIVATION_FRACTION = 0.4  # of the memory


@dataclass(frozen=True)
class BaseModels:
    names: dict[str, str]  # of the frozen models, by role
    lm: LanguageModel
    encoder: FrozenEncoder
    target: TargetEncoder | None
    earlier: GroundNetwork | None
    decisions: Sequence[Decision]

    @classmethod
    def load(
        cls,
        options: GroundOptions,
        earlier: GroundNetwork | None,
        runtime: Runtime,
        open_encoder: Callable[[str], FrozenEncoder],
    ) -> "BaseModels":
        decisions = [] if options.decisions is None else read_decisions(options.decisions, options.decoding())
        if options.painted:
            import_diffusers()  # A missing package should not wait for the first validation.
        if earlier is not None and earlier.config.has_decision_head and not decisions:
            console.warn("Training outdates the model's decision head. To fit it again, give --decisions.")
        requested = {LM: options.lm, ENCODER: options.encoder or DEFAULT_MODEL}
        given = {PAINTER: options.painter, TARGET_ENCODER: options.target_encoder}
        frozen = earlier.config.frozen if earlier else requested | given
        names = {
            role: pinned(name, locate_painter(name, whole=False) if role == PAINTER else None)
            for role, name in frozen.items()
            if name is not None
        }
        target = open_target(names, runtime, FeatureCache() if options.feature_cache else None)
        if target is not None and PAINTER in names and (width := condition_width(names[PAINTER])) != target.width:
            raise InputError(
                f"The painter reads embeddings of width {width}, and the text encoder's have {target.width}."
            )
        # Neither's refusal should wait for the other's download.
        if sighted := earlier.config.is_sighted if earlier else is_sighted(names[LM]):
            options.require("a vision-language model sees and writes by itself", False, *OF_A_TEXT_LM)
            if options.img_tokens == 0:
                raise InputError("--img-tokens 0 would leave nothing to learn. `train vlm` tunes its captions.")
        encoder = open_encoder(names[ENCODER])
        lm = open_language_model(names[LM], runtime, sighted, options.feature_cache and not options.dry_run)
        return cls(names, lm, encoder, target, earlier, decisions)

    def fingerprints(self) -> dict[str, str]:
        return {
            "the language model": self.lm.fingerprint,
            "the encoder": self.encoder.fingerprint,
            "the target encoder": self.target.fingerprint if self.target else "",
            "the starting model": hash_weights(self.earlier.state_dict()) if self.earlier else "",
            "--decisions": digest(repr(self.decisions)),
        }

    def shape(self, options: GroundOptions, train: Dataset) -> tuple[GroundConfig, float]:
        """The model's config, and the fraction of the captions that are cut."""
        captions = train.captions[:: 1 + len(train.samples) // _TEXTS_MEASURED]
        lengths = list(map(len, self.lm.words.ids(list(map(tidy, captions)))))
        longest = max(1, min(options.max_tokens, max(lengths)), self.earlier.config.longest_text if self.earlier else 1)
        config = self.earlier.config if self.earlier else self._new_shape(options)
        config = config.model_copy(
            update={"frozen": self.names, "max_tokens": options.max_tokens, "longest_text": longest}
        )
        fixed = len(self.lm.words.ids([config.prompt])[0]) + max(config.visual_tokens, config.img_tokens) + 1
        positions = self.lm.positions // 2 if options.join_chance else self.lm.positions  # of each example
        most = positions - fixed
        if options.max_tokens > most:
            raise InputError(
                f"The language model has {self.lm.positions} positions, so --max-tokens is at most {most}."
            )
        _refuse_unused(options, config)
        return config, sum(length > options.max_tokens for length in lengths) / len(lengths)

    def _new_shape(self, options: GroundOptions) -> GroundConfig:
        count = options.img_tokens
        target = self.target
        if count is None:
            count = _USUAL_IMG_TOKENS if target or options.retrieval_head == "mapper" else 1
        retrieval = HeadConfig(kind=options.retrieval_head, tokens=1, width=options.embed_width) if count else None
        generation = None
        if target is not None:
            most = target.tokens if options.generation_head == "mapper" else min(count, target.tokens)
            if (options.target_tokens or 0) > most:
                bound = "the text encoder's" if most == target.tokens else "for a linear head --img-tokens"
                raise InputError(f"--target-tokens is at most {most}: {bound}.")
            generation = HeadConfig(
                kind=options.generation_head, tokens=options.target_tokens or most, width=target.width
            )
        has_mapper = any(head and head.kind == "mapper" for head in (retrieval, generation))
        mapper = MapperConfig(width=options.mapper_width, depth=options.mapper_depth, heads=options.mapper_heads)
        sighted = isinstance(self.lm, SightedLanguageModel)
        layers = getattr(self.lm.model.config.get_text_config(), "num_hidden_layers", 0)
        return GroundConfig(
            frozen={},
            encoder_fingerprint=self.encoder.fingerprint,
            lm_width=self.lm.width,
            is_tied=self.lm.is_tied,
            picture_width=self.encoder.width,
            visual_tokens=0 if sighted else options.visual_tokens,
            pooled_layers=tuple(sorted({round(depth * layers) for depth in _POOLED_DEPTHS})) if sighted else (),
            img_tokens=count,
            retrieval=retrieval,
            generation=generation,
            painter_tokens=target.tokens if target else 0,
            mapper=mapper if has_mapper else None,
            prompt=options.prompt,
            caption_end=options.caption_end,
            max_tokens=options.max_tokens,
            longest_text=1,
        )


def open_target(names: dict[str, str], runtime: Runtime, cache: FeatureCache | None) -> TargetEncoder | None:
    name = names.get(TARGET_ENCODER) or names.get(PAINTER)
    return None if name is None else TargetEncoder(name, TARGET_ENCODER not in names, runtime, cache)


def choose_defaults(options: GroundOptions, config: GroundConfig, lm: LanguageModel, rows: int) -> GroundOptions:
    """Everything but the length, and how much is encoded."""
    layers = getattr(lm.model.config.get_text_config(), "num_hidden_layers", 32)
    tokens = config.longest_text + config.visual_tokens + config.img_tokens
    row_bytes = tokens * (100 * lm.width * layers + 24 * lm.size)
    if config.mapper is not None:
        row_bytes += 100 * config.mapper.width * config.mapper.depth * (config.painter_tokens + 2 * config.img_tokens)
    fit_rows = None
    if not options.from_:
        fit_rows = min(rows, _SIGHTED_FIT_ROWS if config.is_sighted else _USUAL_FIT_ROWS)
        if options.minutes:
            fit_rows = min(fit_rows, 1 + int(_FIT_ROWS_A_MINUTE * (1 + config.is_sighted) * options.minutes))
    return options.with_defaults(
        batch_size=max(2, min(rows // 4, 128 if lm.device.type == "cuda" and rows > 100_000 else 32)),
        lr=2e-4 if options.from_ else 1e-3,
        weight_decay=0.01,
        fit_rows=fit_rows,
        chunk_size=max(2, min(4096, int(_ACTIVATION_FRACTION * lm.runtime.memory() / row_bytes))),
    )


def default_epochs(steps_per_epoch: int) -> float:
    return min(50.0, max(2.0, 400 / steps_per_epoch))


def _refuse_unused(options: GroundOptions, config: GroundConfig) -> None:
    options.require("there are no IMG tokens", config.retrieval, *OF_RETRIEVAL)
    options.require("--retrieval-weight is 0", options.retrieval_weight, "extra_negatives")
    options.require("there is no --painter or --target-encoder", config.generation, *OF_GENERATION)
    options.require("there is no --painter", PAINTER in config.frozen, "decisions", "painted")
    options.require("neither head is a mapper", config.mapper, *OF_A_MAPPER, "dropout", "strategy")
    options.require("it acts on a mapper, and neither head is one", config.mapper, "activation_checkpointing")
    options.require("only a mapper is compiled", config.mapper or not options.compile, "compile")
    learns_retrieval = config.retrieval and options.retrieval_weight
    learns_generation = config.generation and options.generation_weight
    if not ((options.caption_weight and not config.is_sighted) or learns_retrieval or learns_generation):
        raise InputError("Every loss has the weight 0, so nothing would be learned.")
