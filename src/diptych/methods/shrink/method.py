"""`diptych shrink`."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from diptych import console
from diptych.data.sources.names import Source
from diptych.shared.contrastive.trainable import merge_adapters
from diptych.engine.checkpoints import LoopState
from diptych.engine.callbacks import OnValidation
from diptych.engine.loop import Loop
from diptych.engine.recipes import build_options
from diptych.engine.run_folder import RunFolder
from diptych.evaluation.distributed import DividedEmbedder
from diptych.evaluation.footprint import measure_footprints
from diptych.evaluation.scores import Embedder
from diptych.files import digest
from diptych.forgetting.drift import drift, probe
from diptych.methods.shrink.budgeting import Times
from diptych.methods.shrink.config import TOWERS, ShrinkOptions
from diptych.methods.shrink.costs import ShrinkCosts
from diptych.methods.shrink.picking import Picker, runtime_of
from diptych.methods.shrink.stages import plan_stages, with_schedule
from diptych.methods.shrink.base_models import Start, load_start
from diptych.methods.shrink.students import Students, read_student
from diptych.methods.shrink.task import ShrinkTask
from diptych.models.encoder import Encoder, Pretrained
from diptych.models.folder import save_model
from diptych.models.runtime import Runtime
from diptych.distributed import current_team
from diptych.training import trainer as training
from diptych.training.length import has_same_length, resumed_options
from diptych.commands.loading import open_model
from diptych.training.evaluator import MatchingProof, fitted_label_scale, validation_scores
from diptych.training.result import training_result, write_outcome
from diptych.training.splits import RunSets, read_sets
from diptych.methods.shrink.lengths import first_options, scored_part, with_length
from diptych.methods.shrink.summary import shrink_doubts, shrink_plan, shrink_result, size_notes
from diptych.training.summary import announce, dry_run_result, model_card, run_facts, run_notes

METHOD = "shrink"
_TIMED = {"cpu": 8, "mps": 32, "cuda": 128}  # pictures in a timed batch, and a third of its texts
_SOME_TEXTS = [f"a photo of {number} people who walk a dog along a street" for number in range(384)]


def shrink(
    model: str | os.PathLike[str] | None = None,
    data: Source | Sequence[Source] = None,
    *,
    recipe: str | os.PathLike[str] | None = None,
    on_validation: OnValidation | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Make a dual encoder smaller, and return what `diptych shrink --json` prints.

    `options` are the command's flags with underscores, such as `keep`, `out` and `minutes`. They override the recipe.
    """
    given = {name: value for name, value in (("model", model), ("data", data)) if value is not None}
    asked = build_options(ShrinkOptions, given | options, recipe)
    return training.run_training(shrink, asked, _shrink, on_validation)


def _shrink(asked: ShrinkOptions, run: RunFolder, started: float) -> dict[str, Any]:
    team, (record, runtime) = current_team(), training.open_run(asked, run, METHOD)
    asked, templates = training.with_templates(asked, record, asked.model)
    sets = read_sets(asked, need_text=None)
    asked.require("no set has labels", any(one.classes for one in (sets.train, *sets.scored)), "class_names")
    start = load_start(asked, runtime, open_model)
    inputs = sets.fingerprints() | start.fingerprints() | {"--templates": digest(*templates)}
    if (result := training.finished_result(asked, run, record, METHOD, inputs)) is not None:
        return result
    times = cache(lambda: Times(start.encoder, sets.train))
    options = resumed_options(asked, record) if record else first_options(asked, start, sets, runtime, times, started)
    start, stages = _with_borrowed(start, options), plan_stages(options, start.encoder.model)
    if options.steps is not None:
        with_schedule(options, options.steps)  # Too few steps should not wait for the pruning.
    if record is None and not asked.dry_run:
        # Pruning takes minutes, so the run is on record before its length is known.
        team.leader_does(
            lambda: run.write_record(METHOD, asked, options.replace(steps=0 if options.steps == 0 else None), inputs)
        )
    planned = record if record is not None and record.resolved["steps"] is not None else None

    sets = scored_part(
        sets, options, only_prunes=options.steps == 0 and (record is None or has_same_length(asked, record))
    )
    if planned is None and options.has_one_shot and not asked.dry_run:
        pictures = min(options.calibration or 0, len(sets.train.pictures))
        console.note(f"Pruning {options.model} in one shot, from {console.counted(pictures, 'picture')}.")
    picker = Picker(options, sets.train, templates, is_rough=asked.dry_run)
    students = None if asked.dry_run else Students(run, start.encoder.tokenizer)
    task = ShrinkTask(start, sets.sources, templates, options, stages, picker, students)
    options.require("no block is trained", task.sharding.is_active, "strategy")
    proof = MatchingProof(
        sets, task, templates, start.teacher, "Raise --keep" + " or lower --lr" * (options.steps != 0)
    )
    is_teacher = start.teacher.encoder is start.model
    original = DividedEmbedder(start.teacher if is_teacher else start.model)
    before = None if asked.dry_run else proof.score_start(original)
    scored = training.scored_keys(sets, task, is_scored_before=False, is_scored_apart=False)
    costs = cache(lambda: ShrinkCosts(task, scored, times()))
    # A dry run has neither pruned nor scored, and a real one would have by now.
    unspent = 0.0
    if asked.dry_run:
        unspent = times().scoring(sets.scored) + times().pruning(options, stages[0], options.calibration or 0)
    task.options = options = with_length(asked, task, costs, sets, planned, started - unspent)
    announce(shrink_plan(task, sets), task, shrink_doubts(task, sets))
    if asked.dry_run:
        return dry_run_result(task, costs(), time.monotonic() - started + unspent)

    training.remember_scored(task, scored)
    task.options = options = options.replace(compile=bool(options.steps) and training.compiles(task, costs))
    training.record_run(run, METHOD, asked, options, inputs, sets)

    def validate() -> Any:
        with task.sharding.whole():
            return proof.validate()

    # The loss is scaled if any tower computes in fp16.
    has_fp16 = any(runtime_of(options, name, task.encoder).precision == "fp16" for name in TOWERS)
    scaling = Runtime(runtime.device, "fp16") if has_fp16 else runtime
    state = Loop(task, options, scaling, run.path, validate if sets.val else None, started).run(before)
    with task.sharding.whole():
        return _finish(task, sets, proof, original, run, state)


def _with_borrowed(start: Start, options: ShrinkOptions) -> Start:
    """A locked tower that is the teacher's gives the teacher's vectors, unless it computes in another way."""
    if options.lock is None or options.lock not in start.from_teacher:
        return start
    is_alike = runtime_of(options, options.lock, start.encoder) == start.teacher.encoder.runtime
    return (
        replace(start, borrowed=frozenset([options.lock]))
        if is_alike and not (options.lock == "image" and options.mask)
        else start
    )


def _finish(
    task: ShrinkTask, sets: RunSets, proof: MatchingProof, original: Embedder, run: RunFolder, state: LoopState
) -> dict[str, Any]:
    began, start = time.monotonic() - state.seconds, task.start
    facts, notes = run_facts(shrink_plan(task, sets), sets, state), run_notes(task, sets, state) + size_notes(task)
    counts = task.parameter_counts()
    merge_adapters(task.model)
    is_taught = state.step > 0
    untrained, known = None, proof.validated if state.best_step == state.step else {}
    if sets.val and state.step:
        picked = read_student(run.stages / task.stages[-1].pruned).model
        scores = proof.score(sets.val[0], DividedEmbedder(task.twin(picked)))
        untrained = scores.values
        if state.best_score is None or untrained[scores.headline] > state.best_score:
            notes.append("Training did not improve on the pruned model, so that is the result. Try a lower --lr.")
            facts["Checkpoint"] = "none: the pruned model before its training"
            task.use(picked)
            is_taught = len(task.stages) > 1 or task.options.has_gates
            known = {id(sets.val[0]): scores}
    changes = proof.score_result(known)
    task.restore_logits(is_taught)
    task.model.set_label_scale(fitted_label_scale(validation_scores(sets, changes)) or task.model()[0].item())
    task.model.set_templates(task.templates)
    models: dict[str, Any] = {"before": start.model}
    result = training_result(changes, sets, task.options.model or "", notes, state) | counts | {"untrained": untrained}
    advice = "A higher --keep, or more varied data, limits that."
    result["drift"] = drift(probe(original), probe(DividedEmbedder(task)), advice)
    if start.teacher.encoder is not start.model:
        models["teacher"], result["teacher"] = (
            start.teacher.encoder,
            proof.score(sets.proof, DividedEmbedder(start.teacher)).values,
        )

    def write() -> dict[str, Any]:
        student = Pretrained(task.model, task.encoder.tokenizer)
        models["after"] = Encoder(student, start.model.runtime)
        count = _TIMED[task.encoder.runtime.device.type]
        texts = (changes[0].after.searches.texts or _SOME_TEXTS)[: 3 * count]
        footprints = measure_footprints(models, sets.proof.pictures[:count], texts)
        whole = result | shrink_result(task, changes[0], footprints)
        save_model(run.model, student, model_card(task, facts, whole))
        return write_outcome(
            run, whole, changes, facts, training.with_streamed(sets, task, state.step), began, task.plots()["structure"]
        )

    return current_team().leader_does(write)
