"""`diptych train clip`."""

import os
import time
from collections.abc import Sequence
from functools import cache
from typing import Any

from diptych import console
from diptych.data.language import unreadable_language_warning
from diptych.data.sources import Source
from diptych.data.templates import resolve_templates
from diptych.dual.costs import Costs
from diptych.dual.pairs import texts_of, training_texts
from diptych.dual.task import DualTask
from diptych.dual.tuning import blend_weights, merge_adapters
from diptych.engine.checkpoints import LoopState
from diptych.engine.listening import OnValidation
from diptych.engine.loop import Loop
from diptych.engine.recipes import build_options
from diptych.engine.run_folder import RunFolder
from diptych.evaluation.baseline import CommonestTexts
from diptych.evaluation.scores import Embedder
from diptych.files import digest, staged
from diptych.methods.clip.config import ClipOptions
from diptych.methods.clip.defaults import choose_defaults, default_epochs
from diptych.methods.clip.start import START, describe_start, fingerprint_start, starting_model, unchanged_start
from diptych.models.encoder import Encoder, Pretrained
from diptych.models.folder import save_model
from diptych.team import current_team
from diptych.workflows import training
from diptych.workflows.clip_summary import clip_doubts, clip_plan, forgetting_notes
from diptych.workflows.lengths import resumed_options
from diptych.workflows.loading import open_model
from diptych.workflows.proof import MatchingProof, fitted_label_scale
from diptych.workflows.results import training_result, write_outcome
from diptych.workflows.sets import RunSets, read_sets
from diptych.workflows.summary import (
    announce,
    dry_run_result,
    model_card,
    run_facts,
    run_notes,
)

METHOD = "clip"


def train_clip(
    data: Source | Sequence[Source] = None,
    *,
    recipe: str | os.PathLike[str] | None = None,
    on_validation: OnValidation | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Train or fine-tune a dual encoder, and return what `diptych train clip --json` prints.

    `data` is a path, a pattern, a `datasets` object, or a list of them. `options` are the command's flags
    with underscores, such as `out`, `val` and `batch_size`; `--from` is `from_`. They override the recipe.
    """
    asked = build_options(ClipOptions, options if data is None else {"data": data, **options}, recipe)
    return training.run_training(train_clip, asked, _train, on_validation)


def _train(asked: ClipOptions, run: RunFolder, started: float) -> dict[str, Any]:
    team, (record, runtime) = current_team(), training.open_run(asked, run, METHOD)
    templates, sets = resolve_templates(asked.templates), read_sets(asked)
    asked.require(
        "no set has labels", any(one.classes for one in (sets.train, *sets.scored)), "templates", "class_names"
    )
    captions = training_texts(sets.train, templates)
    start = starting_model(asked, captions, open_model)
    inputs = sets.fingerprints() | {START: fingerprint_start(start, asked), "--templates": digest(*templates)}
    if (result := training.finished_result(asked, run, record, METHOD, inputs)) is not None:
        return result
    if record is None:
        options = choose_defaults(asked, start.model, sets.rows, sets.pictures, runtime)
        # Machines may differ in memory.
        options = options.replace(precision=runtime.precision, chunk_size=min(team.gather(options.chunk_size or 1)))
    else:
        options = resumed_options(asked, record)

    if not asked.trains_tokenizer and (warning := unreadable_language_warning(captions, start.tokenizer)):
        console.warn(warning)
        sets.notes.append(warning)
    task = DualTask(Encoder(start, runtime, options.workers), sets.sources, templates, options)
    sharding = task.sharding
    options.require("no block is trained", sharding.is_active, "strategy")
    proof = MatchingProof(sets, task.encoder, templates)
    rival = _rival(task, sets, templates)
    scored = training.scored_keys(sets, task, rival is None, isinstance(rival, Encoder))
    costs = cache(lambda: Costs(task, scored))
    epochs = default_epochs(options, task.model, task.order.rows)
    task.options = options = training.with_length(asked, task, costs, sets, record, started, epochs)
    announce(clip_plan(task, sets), task, clip_doubts(options, task.locked))
    if asked.dry_run:
        return dry_run_result(task, costs(), time.monotonic() - started)

    training.remember_scored(task, scored)
    task.options = options = options.replace(compile=training.compiles(task, costs))
    team.leader_does(lambda: _write_start(run, asked, task, inputs))
    run.check_shared()
    with sharding.whole():
        before = proof.score_start(rival)
    del rival
    validate = sharding.whole()(proof.validate) if sets.val else None
    state = Loop(task, options, runtime, run.path, validate, started).run(before)
    with sharding.whole():
        return _finish(task, sets, proof, run, state)


def _write_start(run: RunFolder, asked: ClipOptions, task: DualTask[ClipOptions], inputs: dict[str, str]) -> None:
    run.write_record(METHOD, asked, task.options, inputs)
    if asked.trains_tokenizer:  # Checkpoints could not be opened without it.
        with staged(run.tokenizer) as draft:
            draft.mkdir()
            task.encoder.tokenizer.save(draft)


def _rival(task: DualTask[ClipOptions], sets: RunSets, templates: list[str]) -> Embedder | None:
    """What gives the scores before training, unless that is the task's own model."""
    if task.options.has_new_heads:
        return CommonestTexts(text for sample in sets.train.samples for text in texts_of(sample, templates))
    unchanged = unchanged_start(task.options, open_model)
    return Encoder(unchanged, task.encoder.runtime, task.options.workers) if unchanged else None


def _finish(
    task: DualTask[ClipOptions], sets: RunSets, proof: MatchingProof, run: RunFolder, state: LoopState
) -> dict[str, Any]:
    began = time.monotonic() - state.seconds
    options, facts = task.options, run_facts(clip_plan(task, sets), sets, state)
    parameters = task.parameter_counts()
    merge_adapters(task.model)
    if options.blend:
        blend_weights(task.model, starting_model(options, [], open_model).model.state_dict(), options.blend)
    changes = proof.score_result()
    task.model.set_label_scale(fitted_label_scale(changes) or max(task.start_label_scale, task.model()[0].item()))
    baseline = CommonestTexts.NAME if options.has_new_heads else describe_start(options)
    notes = run_notes(task, sets, state) + forgetting_notes(options, sets, changes)
    result = training_result(changes, sets, baseline, notes, state) | parameters

    def write() -> dict[str, Any]:
        save_model(
            run.model, Pretrained(task.model, task.encoder.tokenizer), model_card(task, facts, str(result["verdict"]))
        )
        return write_outcome(run, result, changes, facts, sets, began)

    return current_team().leader_does(write)
