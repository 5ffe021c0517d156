"""`diptych train fusion`."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from diptych.methods.fusion.readers.reading import Stores
from diptych.data.sources.names import Source
from diptych.engine.checkpoints import LoopState
from diptych.engine.callbacks import OnValidation
from diptych.engine.loop import Loop, Validation
from diptych.engine.recipes import build_options
from diptych.engine.run_folder import RunFolder
from diptych.methods.fusion.config import FusionOptions
from diptych.methods.fusion.defaults import default_epochs
from diptych.methods.fusion.folder import FusionParts, save_fusion
from diptych.methods.fusion.model import Fusion
from diptych.methods.fusion.regions import EncodedRegions
from diptych.methods.fusion.base_models import Start, rule_of
from diptych.methods.fusion.task import FusionTask
from diptych.methods.fusion.untrained import answers_of
from diptych.models.dual_encoder import count_parameters
from diptych.models.hub import is_local
from diptych.distributed import current_team
from diptych.methods.fusion import setup as fusion_setup
from diptych.training import trainer as training
from diptych.methods.fusion import summary
from diptych.methods.fusion.evaluation import FusionProof
from diptych.methods.fusion.data import encoding_seconds, every_sample, read_fusion_sets
from diptych.training.length import resumed_options
from diptych.commands.loading import open_fusion_parts
from diptych.training.result import training_result, write_outcome
from diptych.training.splits import RunSets, encoded_part
from diptych.training.costs import StepCosts
from diptych.training.summary import announce_plan, loop_notes, run_facts

METHOD = "fusion"


def train_fusion(
    data: Source | Sequence[Source] = None,
    *,
    recipe: str | os.PathLike[str] | None = None,
    on_validation: OnValidation | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Train a model that reads pictures and texts together, and return what `diptych train fusion --json` prints.

    `options` are the command's flags with underscores, such as `task` and `out`; `--from` is `from_`.
    """
    asked = build_options(FusionOptions, options if data is None else {"data": data, **options}, recipe)
    return training.run_training(train_fusion, asked, _train, on_validation)


def _train(asked: FusionOptions, run: RunFolder, started: float) -> dict[str, Any]:
    team, (record, runtime) = current_team(), training.open_run(asked, run, METHOD)
    earlier = None if asked.from_ is None or asked.is_imported else open_fusion_parts(asked.from_)
    if not (asked.blind or asked.is_stored or (earlier and earlier.network.config.regions.encoder)):
        asked = asked.with_defaults(encoder=training.default_model(record, "encoder"))
    stores = Stores.of(asked, rule_of(asked, earlier.network.config.regions if earlier else None))
    sets = read_fusion_sets(asked, stores)
    start = Start.load(asked, earlier, stores, runtime, training.encoder_opener(asked, runtime))
    inputs = sets.fingerprints() | start.fingerprints()
    if (result := training.finished_result(asked, run, record, METHOD, inputs)) is not None:
        return result
    options = (
        resumed_options(asked, record) if record else fusion_setup.first_options(asked, start, sets, runtime, started)
    )
    sets = encoded_part(sets, options.max_encoded)
    fusion_setup.check_class_languages(options, start, sets)
    answers, (regions, source) = (
        answers_of(start, options, sets.train),
        fusion_setup.region_source(options, start, sets),
    )
    plan, doubts = summary.data_plan(options, start, sets, regions), summary.start_doubts(options, start, sets, regions)
    announce_plan(plan, doubts)
    training.record_early(asked, options, run, record, METHOD, inputs)
    unspent, cache_bytes = 0.0, 0  # which a real run has spent below
    if asked.dry_run and isinstance(source, EncodedRegions):
        unspent, cache_bytes = (
            max(team.gather(sum(encoding_seconds(source, options, sets)))),
            source.cache_bytes(every_sample(sets)),
        )
    source.prepare(every_sample(sets))

    parts = fusion_setup.untrained_parts(options, run, start, sets, regions, answers, source)
    model = Fusion(parts, runtime, start.encoder, start.detector)
    task = fusion_setup.fusion_task(options, model, start, sets, source, run)
    proof = FusionProof(sets, model, task.batcher)
    costs = StepCosts(
        task, task.options, runtime, task.order, sum(map(proof.work, sets.val)), 2 * sum(map(proof.work, sets.scored))
    )
    with task.sharding.whole():
        before = None if asked.dry_run else proof.score_start()
    epochs = default_epochs(options, task.order.steps_per_epoch)
    with task.rehearsing():
        task.options = options = costs.with_length(asked, task.options, epochs, record, started - unspent)
        notes = summary.row_notes(sets, task.batcher.material, answers)
        announce_plan(summary.training_plan(task), notes)
        if asked.dry_run:
            return costs.dry_run(
                options, time.monotonic() - started + unspent, start.frozen_names.values(), cache_bytes
            )
        compiles = training.should_compile(
            task, options, runtime, lambda steps: steps * costs.step_seconds, costs.probe
        )
    task.options = options = options.replace(compile=compiles)
    training.record_run(run, METHOD, asked, options, inputs, sets)

    def validate() -> Validation:
        with task.sharding.whole():
            return proof.validate_into(run, loop.state.step)

    loop: Loop = Loop(task, options, runtime, run.path, validate if sets.val else None, started)
    state, sets = loop.run(before), replace(sets, notes=[*sets.notes, *doubts, *notes])
    with task.sharding.whole():
        return _finish(task, start, parts, sets, proof, run, state, plan)


def _finish(
    task: FusionTask,
    start: Start,
    parts: FusionParts,
    sets: RunSets,
    proof: FusionProof,
    run: RunFolder,
    state: LoopState,
    plan: dict[str, str],
) -> dict[str, Any]:
    began, network, options = time.monotonic() - state.seconds, parts.network, task.options
    facts, changes = run_facts(plan | summary.training_plan(task), sets, state), proof.changes()
    notes, extras = (
        loop_notes(options, sets, state),
        dict[str, Any](task=options.task, parameters=count_parameters(network)),
    )
    if (withheld := proof.without_pictures(changes[0])) is not None:
        notes.insert(0, summary.describe_withheld(withheld))
        extras["without_images"] = withheld.before.values
    if options.protocol == "rerank":
        notes.insert(
            0, summary.describe_weight(proof.weight, options, sets.val[0].name if sets.val else "training rows")
        )
        extras["rerank_weight"] = proof.weight
    if (calibration := proof.calibration) is not None:
        calibration.apply(network)
    result = training_result(changes, sets, proof.baseline, notes, state) | extras

    def write() -> dict[str, Any]:
        if calibration is not None:
            calibration.write(run.calibrations, state.best_step or state.step)
        local = {role for role, name in start.frozen_names.items() if is_local(name)}
        encoder = start.encoder.encoder if start.encoder and "encoder" in local else None
        card = summary.fusion_card(network.config, facts, str(result["verdict"]), task.options)
        save_fusion(run.model, parts, card, encoder, start.detector if "detector" in local else None)
        return write_outcome(run, result, changes, facts, sets, began)

    return current_team().leader_does(write)
