"""`diptych train caption`."""

import json
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from diptych import console
from diptych.data.media.images import is_video
from diptych.data.sources.names import Source
from diptych.data.media.video import USUAL_FRAMES
from diptych.engine.checkpoints import LoopState
from diptych.engine.callbacks import OnValidation
from diptych.engine.loop import Loop
from diptych.engine.recipes import build_options
from diptych.engine.run_folder import RunFolder
from diptych.engine.stages import START, is_whole
from diptych.methods.caption.model import Captioner, CaptionParts
from diptych.methods.caption.config import CaptionOptions
from diptych.methods.caption.defaults import default_epochs
from diptych.methods.caption.folder import save_captioner
from diptych.methods.caption.base_models import Draft, Start
from diptych.methods.caption.targets import Targets
from diptych.methods.caption.task import CaptionTask
from diptych.models.dual_encoder import count_parameters
from diptych.models.hub import is_local, pinned
from diptych.distributed import current_team
from diptych.training import trainer as training
from diptych.methods.caption.costs import step_costs
from diptych.methods.caption.evaluation import CaptionProof
from diptych.methods.caption.data import LANGUAGES, CaptionSets, encoded_part, read_caption_sets
from diptych.methods.caption.setup import encoder_costs, first_options, plain_pictures, untrained
from diptych.methods.caption.summary import caption_card, data_plan, proof_notes, reading_doubts, training_plan
from diptych.training.length import resumed_options
from diptych.commands.loading import open_caption_parts
from diptych.training.result import training_result, write_outcome
from diptych.training.summary import announce_plan, loop_notes, run_facts

METHOD = "caption"


def train_caption(
    data: Source | Sequence[Source] = None,
    *,
    recipe: str | os.PathLike[str] | None = None,
    on_validation: OnValidation | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Train a captioner on sentences or on pairs, and return what `diptych train caption --json` prints.

    `options` are the command's flags with underscores, such as `out`, `encoder` and `lang`; `--from` is `from_`.
    """
    asked = build_options(CaptionOptions, options if data is None else {"data": data, **options}, recipe)
    return training.run_training(train_caption, asked, _train, on_validation)


def _train(asked: CaptionOptions, run: RunFolder, started: float) -> dict[str, Any]:
    team, (record, runtime) = current_team(), training.open_run(asked, run, METHOD)
    if asked.from_ is None:
        asked = asked.with_defaults(encoder=training.default_model(record, "encoder"))
    earlier, encoder_name = (
        open_caption_parts(asked.from_, asked.encoder) if asked.from_ else (None, str(asked.encoder))
    )
    sets = read_caption_sets(asked, earlier)
    plain = plain_pictures(asked)
    every = [item for part in (sets.train, *sets.scored) if part.has_pictures for item in part.inputs.values()]
    asked.require("no set has a video", any(map(is_video, [*every, *plain.pictures])), "frames")
    start = Start.load(asked, training.encoder_opener(asked, runtime)(encoder_name), pinned(encoder_name), earlier)
    inputs = sets.fingerprints() | start.fingerprints() | {"--pictures": plain.fingerprint}
    inputs[LANGUAGES] = json.dumps(sets.train.languages)
    if (result := training.finished_result(asked, run, record, METHOD, inputs)) is not None:
        return result
    options = resumed_options(asked, record) if record else first_options(asked, start, sets, plain, runtime, started)
    sets, frames = encoded_part(sets, options.max_encoded), options.frames or USUAL_FRAMES

    drafts: list[Draft] = []
    if asked.dry_run or team.leader_does(lambda: not is_whole(run.stages / START)):
        team.each_does(
            lambda: drafts.append(Draft(start, options, sets.train)) if team.leads or asked.dry_run else None
        )
    doubts = reading_doubts(start, sets, drafts[0].new_concepts if drafts else [])
    doubts += drafts[0].doubts if drafts else []
    announce_plan(data_plan(options, sets), doubts)
    training.record_early(asked, options, run, record, METHOD, inputs)
    encoding = encoder_costs(options, start, sets, plain)
    unspent = max(team.gather(encoding.seconds())) if asked.dry_run else 0.0  # which a real run has spent below
    vectors, parts = untrained(options, run, start, sets, plain, drafts)

    config = parts.decoder.config
    targets = Targets(sets.train, config.languages, parts.tokenizer, config.max_tokens)
    task = CaptionTask(parts.decoder, sets.sources, targets, vectors, options, runtime)
    costs = step_costs(task, sets)
    model = Captioner(parts, start.encoder, frames)
    proof = CaptionProof(sets, model, vectors, targets, Captioner(earlier, start.encoder, frames) if earlier else None)
    with task.sharding.whole():
        before = None if asked.dry_run else proof.score_start()
    epochs = default_epochs(options, task.order.steps_per_epoch)
    task.options = options = costs.with_length(asked, task.options, epochs, record, started - unspent)
    if targets.cut:
        doubts.append(f"{console.counted(targets.cut, 'training text')} had to be cut to {config.max_tokens} tokens.")
    announce_plan(training_plan(task), doubts[-1:] * bool(targets.cut))
    sets = replace(sets, notes=[*sets.notes, *doubts, *proof_notes(sets)])
    if asked.dry_run:
        return costs.dry_run(
            options, time.monotonic() - started + unspent, [start.encoder_name], encoding.cache_bytes()
        )

    compiles = training.should_compile(task, options, runtime, lambda steps: steps * costs.step_seconds, costs.probe)
    task.options = options = options.replace(compile=compiles)
    training.record_run(run, METHOD, asked, options, inputs, sets)
    validate = task.sharding.whole()(proof.validate) if sets.val else None
    state = Loop(task, options, runtime, run.path, validate, started).run(before)
    with task.sharding.whole():
        return _finish(task, start, parts, sets, proof, run, state)


def _finish(
    task: CaptionTask,
    start: Start,
    parts: CaptionParts,
    sets: CaptionSets,
    proof: CaptionProof,
    run: RunFolder,
    state: LoopState,
) -> dict[str, Any]:
    began, decoder = time.monotonic() - state.seconds, parts.decoder
    facts = run_facts(data_plan(task.options, sets) | training_plan(task), sets, state)
    changes = proof.score_result()
    result = training_result(changes, sets, proof.baseline(sets.proof), loop_notes(task.options, sets, state), state)
    result |= {
        "parameters": count_parameters(decoder),
        "languages": list(decoder.config.languages),
        "chosen_on_pairs": bool(sets.val) and sets.val[0].has_pictures,
    }

    def write() -> dict[str, Any]:
        copied = start.encoder.encoder if is_local(start.encoder_name) else None
        decoder.config = decoder.config.model_copy(update={"encoder": None if copied else start.encoder_name})
        save_captioner(
            run.model, parts, caption_card(decoder.config, facts, str(result["verdict"]), task.options), copied
        )
        return write_outcome(run, result, changes, facts, sets, began)

    return current_team().leader_does(write)
