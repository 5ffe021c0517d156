"""`diptych train clip`."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from diptych import console
from diptych.data.language import unreadable_language_warning
from diptych.data.sources import Source
from diptych.data.templates import fill, resolve_templates
from diptych.dual.costs import Costs, Scored, probe_batch
from diptych.dual.pairs import texts_of, training_texts
from diptych.dual.task import DualTask
from diptych.dual.tuning import blend_weights, merge_adapters
from diptych.engine.checkpoints import Checkpoints, LoopState
from diptych.engine.launching import launch, must_launch
from diptych.engine.logs import import_wandb
from diptych.engine.loop import Loop
from diptych.engine.memory import explaining_memory
from diptych.engine.parallel import Sharding
from diptych.engine.processes import joined
from diptych.engine.recipes import build_options
from diptych.engine.run_folder import RunFolder, RunRecord
from diptych.engine.timing import default_intervals, try_compiling
from diptych.errors import InputError
from diptych.evaluation.baseline import CommonestTexts
from diptych.evaluation.scores import Embedder
from diptych.files import digest, staged
from diptych.methods.clip.config import ClipOptions
from diptych.methods.clip.defaults import choose_defaults, default_epochs
from diptych.methods.clip.start import START, describe_start, fingerprint_start, starting_model, unchanged_start
from diptych.models.encoder import Encoder, Pretrained, text_key
from diptych.models.folder import save_model
from diptych.models.runtime import choose_runtime, keep_freed_memory
from diptych.team import current_team
from diptych.workflows.clip_summary import (
    describe_plan,
    doubtful_settings,
    dry_run_result,
    model_card,
    run_facts,
    run_notes,
)
from diptych.workflows.lengths import has_same_length, plan_steps, resumed_options
from diptych.workflows.loading import open_model
from diptych.workflows.proof import Proof, fitted_label_scale
from diptych.workflows.report.page import write_report
from diptych.workflows.results import training_result
from diptych.workflows.sets import RunSets, read_sets

METHOD = "clip"
# Compiling takes a minute or so, and wins a fraction of each step.
_FEWEST_STEPS_TO_COMPILE, _FEWEST_SECONDS_TO_COMPILE = 1000, 1800


def train_clip(
    data: Source | Sequence[Source] = None, *, recipe: str | os.PathLike[str] | None = None, **options: Any
) -> dict[str, Any]:
    """Train or fine-tune a dual encoder, and return what `diptych train clip --json` prints.

    `data` is a path, a pattern, a `datasets` object, or a list of them. `options` are the command's flags
    with underscores, such as `out`, `val` and `batch_size`; `--from` is `from_`. They override the recipe.
    """
    started = time.monotonic()
    asked = build_options(ClipOptions, options if data is None else {"data": data, **options}, recipe)
    if asked.wandb is not None:
        import_wandb()  # A missing package should not wait for the data to be read.
    if must_launch(asked):
        return launch(train_clip, asked)
    keep_freed_memory()
    run = RunFolder(asked.out or Path(os.devnull))
    with joined(asked), explaining_memory(asked):
        if asked.out is not None:
            current_team().leader_does(run.check_ours)
        with nullcontext() if asked.dry_run else run.locked():
            return _train(asked, run, started)


def _train(asked: ClipOptions, run: RunFolder, started: float) -> dict[str, Any]:
    team, record = current_team(), run.record()
    if record is not None:
        run.refuse_changes(record, METHOD, asked, {})
    precision = asked.precision if record is None else record.resolved["precision"]
    runtime = choose_runtime(asked.device, team.leader_does(lambda: choose_runtime(asked.device, precision).precision))
    templates, sets = resolve_templates(asked.templates), read_sets(asked)
    asked.require(
        "no set has labels", any(one.classes for one in (sets.train, *sets.scored)), "templates", "class_names"
    )
    captions = training_texts(sets.train, templates)
    start = starting_model(asked, captions, open_model)
    inputs = sets.fingerprints() | {START: fingerprint_start(start, asked), "--templates": digest(*templates)}
    if differing := [name for other in team.gather(inputs) for name in inputs if other[name] != inputs[name]]:
        raise InputError(f"The processes disagree on {differing[0]}. Give every machine the same files.")
    if record is None:
        options = choose_defaults(asked, start.model, sets.rows, sets.pictures, runtime)
        # Machines may differ in memory.
        options = options.replace(precision=runtime.precision, chunk_size=min(team.gather(options.chunk_size or 1)))
    else:
        run.refuse_changes(record, METHOD, asked, inputs)
        if has_same_length(asked, record) and not asked.dry_run and (result := run.result()) is not None:
            console.note(f"The run in {run.path} is finished. Give a longer length to go on with it.")
            return result | {"model": str(run.model), "report": str(run.report)}
        options = resumed_options(asked, record)

    if not asked.trains_tokenizer and (warning := unreadable_language_warning(captions, start.tokenizer)):
        console.warn(warning)
        sets.notes.append(warning)
    task = DualTask(Encoder(start, runtime, options.workers), sets.sources, templates, options)
    sharding = Sharding(task.module, runtime.device, options.strategy == "fsdp")
    options.require("no block is trained", sharding.is_active, "strategy")
    proof = Proof(sets, task.encoder, templates)
    rival = _rival(task, sets, templates)
    scored = _scored_keys(sets, task, templates, rival)
    costs = cache(lambda: Costs(task, scored))
    task.options = options = _with_length(asked, task, costs, sets, record, started)
    console.note(describe_plan(task, sets))
    for doubt in doubtful_settings(task):
        console.warn(doubt)
    if asked.dry_run:
        return dry_run_result(task, costs(), time.monotonic() - started)

    _remember_scored(task, scored)
    task.options = options = options.replace(compile=_compile(task, costs))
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


def _with_length(
    asked: ClipOptions,
    task: DualTask[ClipOptions],
    costs: Callable[[], Costs],
    sets: RunSets,
    record: RunRecord | None,
    started: float,
) -> ClipOptions:
    def steps_within(seconds: float) -> int:
        measured = costs()  # Measuring takes some of the time, too.
        return min(current_team().gather(measured.most_steps_within(seconds - (time.monotonic() - started))))

    progress = Checkpoints(asked.out, keep=0).progress() if asked.out is not None else LoopState()
    steps = plan_steps(
        asked, task.order, default_epochs(task.options, task.model, task.order.rows), steps_within, record, progress
    )
    intervals = default_intervals(steps, task.order.samples_in(steps), sum(len(one.pictures) for one in sets.val))
    if not sets.val:
        del intervals["val_every"]
    options = task.options.replace(steps=steps, epochs=None, samples=None, minutes=None)
    if record is not None and steps != record.resolved["steps"]:
        # Intervals that were chosen for the shorter run would be far too frequent now.
        options = options.replace(
            **{name: getattr(asked, name) or record.asked[name] for name in ("val_every", "log_every")}
        )
    return options.with_defaults(**intervals)


def _rival(task: DualTask[ClipOptions], sets: RunSets, templates: list[str]) -> Embedder | None:
    """What gives the scores before training, unless that is the task's own model."""
    if task.options.has_new_heads:
        return CommonestTexts(text for sample in sets.train.samples for text in texts_of(sample, templates))
    unchanged = unchanged_start(task.options, open_model)
    return Encoder(unchanged, task.encoder.runtime, task.options.workers) if unchanged else None


def _scored_keys(
    sets: RunSets, task: DualTask[ClipOptions], templates: list[str], rival: Embedder | None
) -> list[Scored]:
    scored = []
    for dataset in sets.scored:
        texts = {sample.caption for sample in dataset.samples if sample.caption}
        texts |= {fill(template, name) for name in dataset.classes for template in templates}
        text_keys = {text_key(ids) for ids in task.encoder.tokenizer.encode(sorted(texts)).ids}
        keys = [picture.key for picture in dataset.pictures], sorted(text_keys)
        scored.append(Scored(keys, any(dataset is one for one in sets.val), rival is None, isinstance(rival, Encoder)))
    return scored


def _remember_scored(task: DualTask[ClipOptions], scored: list[Scored]) -> None:
    for one in scored:
        if one.is_validated or one.is_scored_before:
            for feed, keys in zip(task.feeds, one.keys, strict=True):
                feed.expect_again(keys)


def _compile(task: DualTask[ClipOptions], costs: Callable[[], Costs]) -> bool:
    options, runtime = task.options, task.encoder.runtime
    assert options.steps is not None
    if options.compile is None:
        is_long = options.steps >= _FEWEST_STEPS_TO_COMPILE and runtime.device.type != "mps"
        if not (is_long and costs().training_seconds(options.steps) >= _FEWEST_SECONDS_TO_COMPILE):
            return False
    elif not options.compile:
        return False
    batch = probe_batch(task, task.phases(options.steps, 0)[0])
    return try_compiling(task, batch, options, runtime, must_pay=options.compile is None)


def _finish(
    task: DualTask[ClipOptions], sets: RunSets, proof: Proof, run: RunFolder, state: LoopState
) -> dict[str, Any]:
    finishing = time.monotonic()
    options, facts = task.options, run_facts(task, sets, state)
    parameters = task.parameter_counts()
    merge_adapters(task.model)
    if options.blend:
        blend_weights(task.model, starting_model(options, [], open_model).model.state_dict(), options.blend)
    changes = proof.score_result()
    task.model.set_label_scale(fitted_label_scale(changes) or max(task.start_label_scale, task.model()[0].item()))
    baseline = CommonestTexts.NAME if options.has_new_heads else describe_start(options)
    result = training_result(changes, sets, baseline, run_notes(task, sets, state, changes), state) | parameters

    def write() -> dict[str, Any]:
        save_model(run.model, Pretrained(task.model, task.encoder.tokenizer), model_card(task, facts, changes[0]))
        write_report(run, result, changes, facts, sets)
        seconds = round(state.seconds + time.monotonic() - finishing, 1)
        return run.write_result(result | {"seconds": seconds, "model": str(run.model), "report": str(run.report)})

    return current_team().leader_does(write)
