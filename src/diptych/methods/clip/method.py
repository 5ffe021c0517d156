"""`diptych train clip`."""

import os
import time
from collections.abc import Sequence
from functools import cache
from typing import Any

from diptych import console
from diptych.data.sources.names import Source
from diptych.shared.contrastive.costs import Costs, Scored
from diptych.shared.contrastive.pairs import texts_of, training_texts
from diptych.shared.contrastive.trainable import blend_with_base, merge_adapters
from diptych.engine.checkpoints import LoopState
from diptych.engine.callbacks import OnValidation
from diptych.engine.loop import Loop
from diptych.engine.recipes import build_options
from diptych.engine.run_folder import RunFolder
from diptych.evaluation.baseline import CommonestTexts
from diptych.evaluation.distributed import DividedEmbedder
from diptych.evaluation.scores import Embedder
from diptych.files import digest, staged
from diptych.forgetting.drift import Probed, drift, probe
from diptych.forgetting.general import general_inputs
from diptych.methods.clip.config import ClipOptions
from diptych.methods.clip.defaults import choose_defaults, default_epochs
from diptych.methods.clip.base_model import (
    START,
    describe_start,
    fingerprint_start,
    starting_model,
    unchanged_start,
    with_value_range,
)
from diptych.methods.clip.task import ClipTask
from diptych.models.encoder import Encoder, Pretrained
from diptych.models.folder import save_model
from diptych.models.readability import unreadable_language_warning
from diptych.distributed import current_team
from diptych.training import trainer as training
from diptych.methods.clip.summary import clip_doubts, clip_plan, forgetting_notes
from diptych.training.length import resumed_options
from diptych.commands.loading import open_model
from diptych.training.evaluator import MatchingProof, fitted_label_scale, validation_scores
from diptych.training.result import training_result, write_outcome
from diptych.training.splits import RunSets, read_sets
from diptych.training.summary import (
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
    asked, templates = training.with_templates(asked, record, asked.from_)
    asked = asked.with_defaults(from_=None if asked.has_new_heads else training.default_model(record, "from_"))
    sets = read_sets(asked)
    asked.require("no set has labels", any(one.classes for one in (sets.train, *sets.scored)), "class_names")
    captions = training_texts(sets.train, templates)
    start, value_range = with_value_range(
        starting_model(asked, captions, open_model), asked, record, sets.train.pictures
    )
    inputs = sets.fingerprints() | {START: fingerprint_start(start, asked), "--templates": digest(*templates)}
    if (result := training.finished_result(asked, run, record, METHOD, inputs)) is not None:
        return result
    if record is None:
        options = choose_defaults(
            asked.replace(value_range=value_range), start.model, sets.rows, sets.pictures, runtime
        )
        # Machines may differ in memory.
        options = options.replace(precision=runtime.precision, chunk_size=min(team.gather(options.chunk_size or 1)))
    else:
        options = resumed_options(asked, record)

    if not asked.trains_tokenizer and (warning := unreadable_language_warning(captions, start.tokenizer)):
        console.warn(warning)
        sets.notes.append(warning)
    task = ClipTask(Encoder(start, runtime, options.workers), sets.sources, templates, options)
    sharding = task.sharding
    options.require("no block is trained", sharding.is_active, "strategy")
    proof = MatchingProof(sets, task.encoder, templates)
    rival = _rival(task, sets, templates)
    scored = training.scored_keys(sets, task, rival is None, isinstance(rival, Encoder))
    scored += _general_keys(task, isinstance(rival, Encoder))
    costs = cache(lambda: Costs(task, scored))
    epochs = default_epochs(options, task.model, task.order.rows)
    task.options = options = training.with_length(asked, task, costs, sets, record, started, epochs)
    announce(clip_plan(task, sets), task, clip_doubts(options, task.locked))
    if asked.dry_run:
        return dry_run_result(task, costs(), time.monotonic() - started)

    training.remember_scored(task, scored)
    task.options = options = options.replace(compile=training.compiles(task, costs))
    training.record_run(run, METHOD, asked, options, inputs, sets)
    if asked.trains_tokenizer:
        team.leader_does(lambda: _write_tokenizer(run, task))
    run.check_shared()
    with sharding.whole():
        before = proof.score_start(rival)
        probed = None if options.has_new_heads else probe(DividedEmbedder(rival or task.encoder))
        task.fix_anchors()
    del rival
    validate = sharding.whole()(proof.validate) if sets.val else None
    state = Loop(task, options, runtime, run.path, validate, started).run(before)
    with sharding.whole():
        return _finish(task, sets, proof, probed, run, state)


def _write_tokenizer(run: RunFolder, task: ClipTask) -> None:
    """Checkpoints could not be opened without it."""
    with staged(run.tokenizer) as draft:
        draft.mkdir()
        task.encoder.tokenizer.save(draft)


def _general_keys(task: ClipTask, is_probed_apart: bool) -> list[Scored]:
    """The probe and the anchors, which cost about what a set of their size does."""
    if task.options.has_new_heads:
        return []
    probe_keys = training.keys_of(task, *general_inputs("probe"))
    scored = [Scored(probe_keys, False, not is_probed_apart, is_probed_apart)]
    if task.options.anchor:
        scored.append(Scored(training.keys_of(task, *general_inputs("anchors")), False, True, False))
    return scored


def _rival(task: ClipTask, sets: RunSets, templates: list[str]) -> Embedder | None:
    """What gives the scores before training, unless that is the task's own model."""
    if task.options.has_new_heads:
        return CommonestTexts(text for sample in sets.train.samples for text in texts_of(sample, templates))
    unchanged = unchanged_start(task.options, open_model)
    return Encoder(unchanged, task.encoder.runtime, task.options.workers) if unchanged else None


def _finish(
    task: ClipTask, sets: RunSets, proof: MatchingProof, probed: Probed | None, run: RunFolder, state: LoopState
) -> dict[str, Any]:
    began = time.monotonic() - state.seconds
    options, facts = task.options, run_facts(clip_plan(task, sets), sets, state)
    parameters = task.parameter_counts()
    merge_adapters(task.model)
    if options.blend:
        blend_with_base(task.model, starting_model(options, [], open_model).model, options.blend)
    changes = proof.score_result()
    task.model.set_label_scale(fitted_label_scale(validation_scores(sets, changes)) or task.model()[0].item())
    task.model.set_templates(task.templates)
    baseline = CommonestTexts.NAME if options.has_new_heads else describe_start(options)
    notes = run_notes(task, sets, state) + forgetting_notes(options, sets, changes)
    result = training_result(changes, sets, baseline, notes, state) | parameters
    if probed is not None:
        advice = "A higher --anchor limits that, and `diptych blend` mixes the starting weights back in."
        result["drift"] = drift(probed, probe(DividedEmbedder(task.encoder)), advice)

    def write() -> dict[str, Any]:
        save_model(run.model, Pretrained(task.model, task.encoder.tokenizer), model_card(task, facts, result))
        return write_outcome(run, result, changes, facts, training.with_streamed(sets, task, state.step), began)

    return current_team().leader_does(write)
