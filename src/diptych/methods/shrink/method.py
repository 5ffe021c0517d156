"""`diptych shrink`: pruning and distillation, after TinyCLIP (Wu et al., 2023)."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from diptych import console
from diptych.distributed import current_world
from diptych.engine.checkpoints import LoopState
from diptych.engine.loop import Validation
from diptych.engine.reuse import reusing
from diptych.errors import InputError
from diptych.evaluation.distributed import DistributedEmbedder
from diptych.evaluation.scores import Embedder
from diptych.evaluation.verdict import Change
from diptych.forgetting.drift import drift, probe
from diptych.methods.shrink.base_models import BaseModels, load_base_models
from diptych.methods.shrink.budgeting import Times
from diptych.methods.shrink.compression import Search, refit, round_weights, with_candidates
from diptych.methods.shrink.config import TOWERS, ShrinkOptions
from diptych.methods.shrink.data import scored_part, within_limits, within_memory, within_time
from diptych.methods.shrink.defaults import choose_defaults, default_epochs
from diptych.methods.shrink.footprint import measure_footprints
from diptych.methods.shrink.fusing import with_towers
from diptych.methods.shrink.picking import Picker, runtime_of
from diptych.methods.shrink.speed import TIMED, as_used
from diptych.methods.shrink.stages import plan_stages, with_schedule
from diptych.methods.shrink.students import Students, read_student
from diptych.methods.shrink.summary import (
    compression_notes,
    shrink_plan,
    shrink_result,
    shrink_warnings,
    size_notes,
    speed_notes,
)
from diptych.methods.shrink.task import ShrinkTask
from diptych.methods.shrink.workload import ShrinkWorkload
from diptych.models.encoder import Encoder, Pretrained
from diptych.models.runtime import Runtime
from diptych.shared.contrastive.evaluator import MatchingEvaluator
from diptych.shared.contrastive.method import ContrastiveMethod
from diptych.shared.contrastive.summary import masking_notes, option_warnings
from diptych.shared.contrastive.trainable import merge_adapters
from diptych.shared.contrastive.workload import Scored
from diptych.training.length import has_same_length
from diptych.training.method import Outcome, Precompute
from diptych.training.run import Run

_FALLBACK_TEXTS = [f"a photo of {number} people who walk a dog along a street" for number in range(384)]
_PLANNED = 0.94  # of the time; pruning cannot be hurried, and runs a little slower than a short measurement of it
_MOST_ROWS_ON_A_CPU = 10_000
_IMAGES_FOR_A_HEAD = 128


class ShrinkMethod(ContrastiveMethod[ShrinkOptions]):
    task: ShrinkTask

    def __init__(self, requested: ShrinkOptions, run: Run) -> None:
        super().__init__(requested, run, requested.model, need_text=None)
        self._base = load_base_models(self.requested, run.runtime, run.models.dual_encoder)
        self._base.model.model.requires_grad_(False)
        is_teacher = self._base.teacher.encoder is self._base.model
        self._original = DistributedEmbedder(self._base.teacher if is_teacher else self._base.model)
        self._scored: list[Scored] = []

    def fingerprints(self) -> dict[str, str]:
        return self._base.fingerprints() | super().fingerprints()

    def resolve_defaults(self) -> ShrinkOptions:
        """It also sets `steps` to 0 for a run that only prunes."""
        base = self._base
        splits = self.splits
        requested = self.requested
        if len({source.has_texts for source in splits.sources}) > 1:
            raise InputError("Some sources have captions or labels and others do not. Give sources of one kind.")
        train = splits.train
        options = choose_defaults(requested, base, splits.rows, train.has_captions, train.has_texts, self.run.runtime)
        if base.teacher.width != base.config.embed_width and not all(part.has_texts for part in splits.scored):
            raise InputError(
                "Images alone are scored against the teacher's embeddings, which have another width. Give --val."
            )
        if requested.minutes is not None:
            times = self._times  # Measuring takes some of the time, too.
            seconds = _PLANNED * 60 * requested.minutes - max(current_world().gather(self.run.elapsed))
            options = within_time(options, requested, base, splits, times, seconds)
        elif self.run.limits_data:
            options = within_limits(options, requested, base, splits)
        return within_memory(options, base) if options.has_one_shot and requested.calibration is None else options

    def precompute(self, options: ShrinkOptions) -> Precompute:
        record = self.run.record
        if (
            record is not None
            and options.steps == 0
            and options.keep == 1
            and not has_same_length(self.requested, record)
        ):
            raise InputError(f"The run in {options.out} has pruned nothing, so there is nothing to train.")
        stages = plan_stages(options, self._base.encoder.model)
        if options.steps is not None:
            with_schedule(options, options.steps)  # Too few steps should not wait for the pruning.
        only_prunes = options.steps == 0 and (record is None or has_same_length(self.requested, record))
        self.splits = scored_part(self.splits, options, only_prunes)
        return Precompute(seconds=lambda: self._times.pruning(options, stages[0], options.calibration or 0))

    def build(self, options: ShrinkOptions) -> tuple[ShrinkTask, MatchingEvaluator]:
        base = _with_borrowed(self._base, options)
        splits = self.splits
        record = self.run.record
        if options.has_one_shot and not options.dry_run and (record is None or record.resolved["steps"] is None):
            images = min(options.calibration or 0, len(splits.train.images))
            console.note(f"Pruning {options.model} in one shot, from {console.counted(images, 'image')}.")
        stages = plan_stages(options, base.encoder.model)
        picker = Picker(options, splits.train, self.templates, is_rough=options.dry_run)
        is_unchanged = options.steps == 0 and options.keep == 1
        students = None if options.dry_run or is_unchanged else Students(self.run.folder, base.encoder.tokenizer)
        task = ShrinkTask(base, splits.sources, self.templates, options, stages, picker, students)
        options.require("no block is trained", task.sharding.is_active, "strategy")
        if any(runtime_of(options, name, task.encoder).precision == "fp16" for name in TOWERS):
            task.runtime = Runtime(self.run.runtime.device, "fp16")  # so that the loss is scaled
        self._scored = self._scored_splits(task, is_scored_before=False, is_scored_apart=False)
        advice = "Raise --keep" if options.steps == 0 else "Raise --keep or lower --lr"
        return task, MatchingEvaluator(splits, task, self.templates, base.teacher, advice, base.fitted)

    def workload(self) -> ShrinkWorkload:
        return ShrinkWorkload(self.task, self.evaluator, self._scored, lambda: self._times)

    def default_steps(self) -> int:
        return self.steps_for(default_epochs(self.task.order.rows), _MOST_ROWS_ON_A_CPU)

    def fewest_steps(self) -> int:
        """Each stage has a step, after one with gates."""
        options = self.task.options
        if options.prune_step or options.stage_steps is not None:
            return 1  # The user has laid the stages out, and is told if they do not fit.
        return options.stages * (2 if options.has_gates else 1)

    def scheduled(self, options: ShrinkOptions) -> ShrinkOptions:
        return with_schedule(options, options.steps or 0, is_timed=self.requested.minutes is not None)

    def describe(self) -> dict[str, str]:
        return shrink_plan(self.task, self.splits)

    def warnings(self) -> list[str]:
        return shrink_warnings(self.task, self.splits) + option_warnings(self.task)

    def score_before(self) -> Validation | None:
        self._cache_when_scored(self._scored)
        return self.evaluator.score_before(self._original)

    def finalize(self, state: LoopState, notes: list[str]) -> Outcome:
        task = self.task
        splits = self.splits
        evaluator = self.evaluator
        notes = notes + masking_notes(task, state) + size_notes(task)
        entries: dict[str, Any] = task.parameter_counts() | {"untrained": None}
        facts = {}
        merge_adapters(task.model)
        is_distilled = state.step > 0
        known = evaluator.validated if state.best_step == state.step else {}
        if splits.val and state.step:
            picked = read_student(self.run.folder.stages / task.stages[-1].pruned).model
            scores = evaluator.score(splits.val[0], DistributedEmbedder(task.twin(picked)))
            entries["untrained"] = scores.values
            if state.best_score is None or scores.values[scores.headline] > state.best_score:
                notes.append("Training did not improve on the pruned model, so that is the result. Try a lower --lr.")
                facts["Checkpoint"] = "none: the pruned model before its training"
                task.use(picked)
                is_distilled = len(task.stages) > 1 or task.options.has_gates
                known = {id(splits.val[0]): scores}
        task.model.set_int8_blocks((0, 0))
        entries["candidates"] = []
        if task.options.compresses:
            entries["candidates"] = self._compress(is_changed=is_distilled or task.options.keep != 1)
            notes += compression_notes(task, entries["candidates"])
            known = {}
        if task.options.feature_cache:
            task.encoder = reusing(task.encoder, fills=True)  # `eval` then finds the embeddings.
        if (head := evaluator.fitted.head) is not None:
            images = splits.train.capped(_IMAGES_FOR_A_HEAD).images
            head = head.moved(self._original.embed_images(images), DistributedEmbedder(task).embed_images(images))
            evaluator.fitted = replace(evaluator.fitted, head=head)
            known = {}
            if evaluator.fitted.head_for(splits.test) is None:
                notes.append("The test set lacks the classifier's labels, so these scores are its encoder's alone.")
        if self._base.model.hubs is not None and evaluator.fitted.hubs is None:
            notes.append("The model's correction for hubs does not hold for other towers, and was left out.")
        task.model.set_labels(self._base.model.model.config.labels)
        changes = evaluator.score_result(known)
        task.restore_logits(is_distilled)
        self._calibrate(changes)
        limit = "A lower --speedup" if task.options.speedup else "A higher --keep"
        advice = f"{limit}, or more varied data, limits that."
        entries["drift"] = drift(probe(self._original), probe(DistributedEmbedder(task)), advice)
        if self._base.teacher.encoder is not self._base.model:
            entries["teacher"] = evaluator.score(splits.test, DistributedEmbedder(self._base.teacher)).values
        entries |= current_world().on_main_process(lambda: self._measured(changes[0]))
        notes += speed_notes(task.options, entries["footprint"])
        baseline = f"{task.options.model}, in int8" if any(self._base.model.int8_blocks) else str(task.options.model)
        return Outcome(changes, baseline, notes, entries, facts, task.plots()["structure"])

    @cached_property
    def _times(self) -> Times:
        return Times(self._base.encoder, self.splits.train)

    def _compress(self, is_changed: bool) -> list[dict[str, Any]]:
        """Gives the task a model in int8 that merges tokens, and returns the candidates for it."""
        task = self.task
        base = self._base
        options = task.options
        splits = self.splits
        model = task.model
        unrounded = None
        teacher: Embedder = base.teacher if base.teacher.encoder is base.model else base.model
        if is_changed or base.encoder is not base.model:
            model = with_towers(task.model, {})
            unrounded = task.encoder
            if len(base.from_teacher) < len(TOWERS) or base.teacher.encoder is not base.model:
                teacher = unrounded  # The original may have another space.
        if options.int8:
            round_weights(model)
        val = next((dataset for dataset in splits.val if dataset is not splits.test), splits.train)
        search = Search(base.model, task.encoder.tokenizer, teacher, val, self.templates, options)
        candidates = current_world().on_main_process(lambda: search.run(model, unrounded))
        encoder = as_used(
            Pretrained(model, task.encoder.tokenizer), with_candidates(model.config, candidates), base.model
        )
        if any(encoder.model.config.image.transformer.merging):
            refit(encoder, teacher, splits.train, options)
        task.finish_with(encoder)
        return candidates

    def _measured(self, change: Change) -> dict[str, Any]:
        """The result's entries on size and speed."""
        task = self.task
        base = self._base
        models: dict[str, Any] = {"before": base.model}
        if base.teacher.encoder is not base.model:
            models["teacher"] = base.teacher.encoder
        models["after"] = Encoder(Pretrained(task.model, task.encoder.tokenizer), base.model.runtime.with_int8(None))
        count = TIMED[task.runtime.device.type]
        texts = (change.after.searches.texts or _FALLBACK_TEXTS)[: 3 * count]
        return shrink_result(task, change, measure_footprints(models, self.splits.test.images[:count], texts))


def _with_borrowed(base: BaseModels, options: ShrinkOptions) -> BaseModels:
    """A locked tower that is the teacher's gives the teacher's embeddings, unless it computes in another way."""
    if options.lock is None or options.lock not in base.from_teacher:
        return base
    arithmetic = base.teacher.arithmetic["images" if options.lock == "image" else "texts"]
    is_alike = runtime_of(options, options.lock, base.encoder).precision == arithmetic
    if not is_alike or (options.lock == "image" and options.mask):
        return base
    return replace(base, borrowed=frozenset([options.lock]))
