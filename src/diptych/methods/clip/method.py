"""`diptych train clip`: contrastive training (Radford et al., 2021; Zhai et al., 2023), with FLIP's masking."""

from functools import cached_property

from diptych.data.general.inputs import general_inputs
from diptych.distributed import current_world
from diptych.engine.checkpoints import LoopState
from diptych.engine.loop import Validation
from diptych.engine.reuse import reusing
from diptych.evaluation.baseline import CommonestTexts
from diptych.evaluation.distributed import DistributedEmbedder
from diptych.evaluation.scores import Embedder
from diptych.evaluation.verdict import Change
from diptych.files import staged
from diptych.forgetting.drift import Probed, drift, probe
from diptych.methods.clip.base_model import (
    BASE_INPUT,
    base_model,
    describe_base,
    fingerprint_base,
    unchanged_base,
    with_value_range,
)
from diptych.methods.clip.config import ClipOptions
from diptych.methods.clip.defaults import choose_defaults, default_epochs
from diptych.methods.clip.summary import clip_plan, clip_warnings, forgetting_notes
from diptych.methods.clip.task import ClipTask
from diptych.models.encoder import Encoder
from diptych.models.readability import unreadable_language_warning
from diptych.shared.contrastive.evaluator import MatchingEvaluator, hub_captions
from diptych.shared.contrastive.method import ContrastiveMethod
from diptych.shared.contrastive.pairs import texts_of, training_texts
from diptych.shared.contrastive.summary import masking_notes, option_warnings
from diptych.shared.contrastive.trainable import blend_with_base, locked_in_towers, merge_adapters
from diptych.shared.contrastive.workload import ContrastiveWorkload, Scored, keys_of
from diptych.training.method import Outcome
from diptych.training.run import Run

_AGAINST_DRIFT = "A higher --anchor limits that, and `diptych blend` mixes the base model's weights back in."


class ClipMethod(ContrastiveMethod[ClipOptions]):
    task: ClipTask

    def __init__(self, requested: ClipOptions, run: Run) -> None:
        super().__init__(requested, run, requested.from_)
        self._captions = training_texts(self.splits.train, self.templates)
        base = base_model(self.requested, self._captions, run.models.dual_encoder)
        self._base, self._value_range = with_value_range(base, self.requested, run.record, self.splits.train.images)
        self._baseline: Embedder | None = None
        self._scored: list[Scored] = []
        self._is_own_baseline = False
        self._before: Validation | None = None
        self._had_head = False
        self._probed: Probed | None = None

    def fingerprints(self) -> dict[str, str]:
        return {BASE_INPUT: fingerprint_base(self._base, self.requested)} | super().fingerprints()

    def resolve_defaults(self) -> ClipOptions:
        options = self.requested.replace(value_range=self._value_range)
        splits = self.splits
        images = splits.images
        if options.arch is not None:  # Only the rows of one source are drawn together, so each counts its own images.
            images = splits.rows - sum(len(source.samples) - len(source.images) for source in splits.sources)
        options = choose_defaults(options, self._base.model, splits.rows, images, self.run.runtime)
        options.check_closing_phase()
        locked = locked_in_towers(options, self._base.model)
        options.require("no layer is locked", any(locked) or options.precision != "int8", "precision")
        if options.precision == "auto" and any(locked) and all(current_world().gather(self._suits_int8(locked))):
            return options.replace(precision="int8")
        return options

    def build(self, options: ClipOptions) -> tuple[ClipTask, MatchingEvaluator]:
        warning = unreadable_language_warning(self._captions, self._base.tokenizer)
        if warning and not options.trains_tokenizer:
            self.note(warning)
        encoder = self._encoder.with_int8(options.precision == "int8" and self.run.runtime.offers_int8)
        task = ClipTask(encoder, self.splits.sources, self.templates, options)
        options.require("no block is trained", task.sharding.is_active, "strategy")
        self._baseline = self._other_baseline(options)
        self._is_own_baseline = self._baseline is None
        is_apart = isinstance(self._baseline, Encoder)
        self._scored = self._scored_splits(task, self._baseline is None, is_apart) + _general_scored(task, is_apart)
        if captions := hub_captions(self.splits):
            self._scored.append(Scored(keys_of(task, [], captions), False, self._baseline is None, is_apart))
        return task, MatchingEvaluator(self.splits, task.encoder, self.templates, hub_captions=captions)

    def workload(self) -> ContrastiveWorkload:
        return ContrastiveWorkload(self.task, self.evaluator, self._scored)

    def default_steps(self) -> int:
        order = self.task.order
        return order.steps_for(default_epochs(self.task.options, self.task.model, order.rows) * order.rows)

    def describe(self) -> dict[str, str]:
        return clip_plan(self.task, self.splits)

    def warnings(self) -> list[str]:
        return clip_warnings(self.task.options, self.task.locked) + option_warnings(self.task)

    def starts_as_baseline(self) -> bool:
        """Not under other image or text rules than the base's. A blend is compared once it is made."""
        return self._is_own_baseline and not self.task.options.blend

    def score_before(self) -> Validation | None:
        task = self.task
        if task.options.trains_tokenizer:
            current_world().on_main_process(self._write_tokenizer)
        self._cache_when_scored(self._scored)
        start = self._baseline if isinstance(self._baseline, Encoder) else self._encoder
        self._had_head = start.head is not None
        self._before = self.evaluator.score_before(self._baseline, start.hubs)
        if not task.options.has_new_heads:
            self._probed = probe(DistributedEmbedder(self._baseline or task.encoder))
        task.fix_anchors()
        self._baseline = None  # It may be a whole second model.
        return self._before

    def finalize(self, state: LoopState, notes: list[str]) -> Outcome:
        task = self.task
        options = self.task.options
        entries: dict[str, object] = dict(task.parameter_counts())
        merge_adapters(task.model)
        if options.blend:
            self._blend(state)
        if state.keeps_start:
            self.evaluator.keep_start()
        if task.model.config.int8_blocks[0] > task.encoder.int8_blocks[0] + 1:
            notes = [*notes, "The base model ran in int8, and less of this one does. `diptych shrink` restores that."]
        task.model.set_int8_blocks(task.encoder.int8_blocks)
        changes = self._score_for_reuse()
        self._calibrate(changes)
        task.model.set_labels(self.splits.train.classes or task.model.config.labels)
        if self._probed is not None:
            entries["drift"] = drift(self._probed, probe(DistributedEmbedder(task.encoder)), _AGAINST_DRIFT)
        notes = notes + masking_notes(task, state) + forgetting_notes(options, self.splits, changes)
        baseline = CommonestTexts.NAME if options.has_new_heads else describe_base(options)
        hubs = self.evaluator.fitted.hubs
        entries["hubs"] = hubs and {
            "captions": len(hubs.captions),
            "neighbours": hubs.neighbours,
            "weight": hubs.weight,
        }
        if hubs is not None:
            notes.append("Text searches are corrected for hubs. The starting model had the same chance.")
        elif self.evaluator.was_corrected:
            notes.append(
                "The starting model's searches were corrected for hubs. None that wins was found for this one."
            )
        if self._had_head:
            baseline = f"the encoder of {baseline}, without its classifier"
            notes.append("The starting model's classifier was left behind. `diptych train classifier` fits a new one.")
        return Outcome(changes, baseline, notes, entries)

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._base, self.run.runtime, self.requested.workers)

    def _blend(self, state: LoopState) -> None:
        task = self.task
        base = base_model(task.options, [], self.run.models.dual_encoder).model
        blend_with_base(task.model, base, task.options.blend)
        before = self._before if self._is_own_baseline else None
        if before is not None and self.evaluator.validate(state.step).goal < before.goal:
            blend_with_base(task.model, base, 1.0)
            state.best_step = 0

    def _suits_int8(self, locked: tuple[int, int]) -> bool:
        self._encoder.model.requires_grad_(False)  # The task unlocks what it trains.
        return self._encoder.suits_int8(texts_too=locked[1] > 0)

    def _other_baseline(self, options: ClipOptions) -> Embedder | None:
        """What gives the scores before training, unless that is the task's own model."""
        if options.has_new_heads:
            samples = self.splits.train.samples
            return CommonestTexts(text for sample in samples for text in texts_of(sample, self.templates))
        unchanged = unchanged_base(options, self.run.models.dual_encoder)
        return Encoder(unchanged, self.run.runtime, options.workers) if unchanged else None

    def _score_for_reuse(self) -> list[Change]:
        """The final embeddings go into the cache, where `eval` finds them."""
        encoder = self.task.encoder
        if self.task.options.feature_cache:
            twin = reusing(encoder, fills=True)
            encoder.image_runner = twin.image_runner
            encoder.text_runner = twin.text_runner
        return self.evaluator.score_result()

    def _write_tokenizer(self) -> None:
        """Checkpoints could not be opened without it."""
        with staged(self.run.folder.tokenizer) as draft:
            draft.mkdir()
            self.task.encoder.tokenizer.save(draft)


def _general_scored(task: ClipTask, is_probed_apart: bool) -> list[Scored]:
    """The drift probe and the anchors, which cost about what a split of their size does."""
    if task.options.has_new_heads:
        return []
    scored = [Scored(keys_of(task, *general_inputs("probe")), False, not is_probed_apart, is_probed_apart)]
    if task.options.anchor:
        scored.append(Scored(keys_of(task, *general_inputs("anchors")), False, True, False))
    return scored
