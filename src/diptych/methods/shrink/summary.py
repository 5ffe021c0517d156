"""What only a `shrink` run has to say about itself."""

from typing import Any

from diptych import console
from diptych.evaluation.verdict import Change
from diptych.methods.shrink.compression import describe
from diptych.methods.shrink.config import TOWERS, ShrinkOptions
from diptych.methods.shrink.stages import keep_fractions
from diptych.methods.shrink.task import ShrinkTask
from diptych.metrics.titles import TITLES
from diptych.models.dual_encoder import count_parameters
from diptych.shared.contrastive.summary import describe_temperature, plan_of
from diptych.training.splits import DatasetSplits


def shrink_plan(task: ShrinkTask, splits: DatasetSplits) -> dict[str, str]:
    options = task.options
    sources = [
        f"the {name} tower of {options.source_of(name)}" for name in TOWERS if options.source_of(name) != options.model
    ]
    sizes = [
        f"{fraction:.0%} of the {' and '.join(names)} {'towers' if len(names) > 1 else 'tower'}"
        for names, fraction in keep_fractions(options).items()
        if fraction < 1 or not options.compresses
    ]
    sizes += [
        f"the {name} tower {width} wide, with {console.counted(depth, 'layer')}"
        for name, (width, depth) in task.stages[-1].shapes.items()
    ]
    if options.int8:
        sizes.append("weights in int8")
    if options.merge:
        sizes.append("tokens merged as far as " + ("needed" if options.speedup else "costs nothing measurable"))
    if options.speedup:
        sizes.append(f"{options.speedup:g} times as fast on images")
    pick = "nothing is pruned" if options.keep == 1 else str(options.pick)
    if options.has_one_shot:
        pick += f", from up to {options.calibration:,} images"
    if options.has_gates:
        steps = ", ".join(map(str, options.prune_step))
        pick += f"; {steps} steps with gates on {', '.join(options.gate)}, at a learning rate of {options.gate_lr:g}"
    if options.word_rank:
        pick += f"; rare words at rank {options.word_rank}"
    if options.stages > 1:
        pick += f"; {options.stages} stages, of {options.stage_steps:,} steps before the last"
    rest = plan_of(task, splits, _objective(task))
    if not options.steps:
        rest = {name: rest[name] for name in ("Data", "Test", "Machine")} | {"Training": "none"}
    return {
        "Model": f"{options.model}" + (f", with {' and '.join(sources)}" if sources else ""),
        "Teacher": f"{options.teacher or options.model}",
        "Size": "; ".join(sizes),
        "Pick": pick,
    } | rest


def shrink_warnings(task: ShrinkTask, splits: DatasetSplits) -> list[str]:
    options = task.options
    if options.keep == 1 and not options.steps:
        return []
    if options.lock == "text" and not splits.train.has_captions and options.text_keep is None:
        console.note("The data has no captions, so only the image tower is shrunk and counted.")
    if options.lock is None and not splits.train.has_captions:
        return ["The text tower is shrunk on class names alone, so it will read little else."]
    return []


def size_notes(task: ShrinkTask) -> list[str]:
    sizes = {name: count_parameters(getattr(task.model, name)) for name in TOWERS}
    notes = []
    for budget in task.stages[-1].budgets:
        if abs(budget.current(sizes) / budget.parameters - 1) > 0.01:
            notes.append(
                f"The {' and '.join(budget.towers)} parameters came to {budget.current(sizes) / budget.original:.1%}, "
                f"not {budget.parameters / budget.original:.1%}: the parts that could be dropped allow nothing nearer."
            )
    return notes


def compression_notes(task: ShrinkTask, candidates: list[dict[str, Any]]) -> list[str]:
    chosen = {candidate["tower"]: candidate for candidate in candidates if candidate["chosen"]}
    if any(candidate["int8"] for candidate in chosen.values()) and not task.encoder.runtime.offers_int8:
        return ["An x86 CPU will compute this model in int8. This device cannot, so the figures are of floats."]
    return [f"The image tower computes {describe(chosen['image'])}, and the text tower {describe(chosen['text'])}."]


def speed_notes(options: ShrinkOptions, footprints: dict[str, dict[str, float]]) -> list[str]:
    reached = footprints["after"]["images_per_second"] / footprints["before"]["images_per_second"]
    if options.speedup is None or round(reached, 1) >= options.speedup:
        return []
    advice = "Give a smaller size, or a higher --speedup."
    return [f"--speedup {options.speedup:g} was missed: the last measurement gave {reached:.2f}. {advice}"]


def shrink_result(task: ShrinkTask, change: Change, footprints: dict[str, dict[str, float]]) -> dict[str, Any]:
    before = footprints["before"]
    after = footprints["after"]
    score = change.fairest[1].headline
    size = f"{after['parameters'] / before['parameters']:.0%} of its parameters"
    on_disk = f"{after['bytes'] / before['bytes']:.0%} of its size"
    if after["parameters"] == before["parameters"] and task.options.int8:
        size = on_disk
    elif abs(after["bytes"] / before["bytes"] - after["parameters"] / before["parameters"]) > 0.01:
        size += f", in {on_disk}"
    verdict = (
        f"The model has {size}, and embeds images "
        f"{after['images_per_second'] / before['images_per_second']:.1f} and texts "
        f"{after['texts_per_second'] / before['texts_per_second']:.1f} times as fast."
    )
    if change.outcome in ("too_few", "not_held_out"):
        verdict += f" {change.verdict}"
    elif score != "teacher_cosine" and change.judged and change.judged[0].values[score] > 0:
        kept = change.judged[1].values[score] / change.judged[0].values[score]
        verdict += f" On this data, it keeps {kept:.1%} of its {TITLES[score].lower()}. {change.unseen.caveat}".rstrip()
    shapes = {name: getattr(task.model.config, name).transformer for name in TOWERS}
    return {
        "verdict": f"{verdict} {change.numbers}".rstrip(),
        "parameters_before": before["parameters"],
        "parameters_after": after["parameters"],
        "footprint": footprints,
        "structure": {
            name: {
                "width": shape.width,
                "heads": [layer.heads for layer in shape.layers],
                "units": [layer.mlp_width for layer in shape.layers],
                "merging": shape.merging,
            }
            for name, shape in shapes.items()
        },
    }


def _objective(task: ShrinkTask) -> str:
    options = task.options
    terms = []
    if options.distill_weight and options.alpha is not None:
        weights = options.distill_weight * options.alpha, options.distill_weight * (1 - options.alpha)
        names = "affinity mimicking", f"{options.loss} loss"
        terms = [f"{weight:g} × {name}" for weight, name in zip(weights, names, strict=True) if weight]
    matching = [f"{options.match:g} × embedding matching"] if options.match else []
    return " + ".join(terms + matching) + (f", {describe_temperature(task)}" if terms else "")
