"""The choices that a user leaves open, made from the models, the data and the machine."""

from functools import partial

from diptych import console
from diptych.distributed import current_world
from diptych.errors import InputError
from diptych.forgetting.anchoring import is_general
from diptych.methods.shrink.allocation import block_fraction, whole_sizes
from diptych.methods.shrink.base_models import BaseModels
from diptych.methods.shrink.config import TOWERS, ShrinkOptions
from diptych.methods.shrink.gating import TowerLogits
from diptych.methods.shrink.sizes import Budget, TowerSize
from diptych.methods.shrink.speed import image_keep_for
from diptych.methods.shrink.stages import Stage, keep_fractions, plan_stages, sizes_of
from diptych.methods.shrink.token_embeddings import compacted, usual_rank
from diptych.models.runtime import Runtime
from diptych.shared.contrastive.chunk_size import fitting_chunk_size

_LEAST_FRACTION_FOR_ONE_SHOT = 0.1  # of the blocks; below it, the embeddings have to get narrower too
_MATCH = 10.0


def choose_defaults(
    requested: ShrinkOptions, base: BaseModels, rows: int, has_captions: bool, has_texts: bool, runtime: Runtime
) -> ShrinkOptions:
    """Everything but the length and the calibration."""
    options = _with_sizes(_with_compression(requested, base), has_captions, has_texts)
    options = _with_objective(options, base, has_texts)
    model = base.encoder.model
    options, sizes = _with_word_rank(options, base)
    options = options.with_defaults(pick=_pick(options, base, sizes))
    options.check_choices()
    on_gpu = runtime.device.type == "cuda"
    layers = "all" if options.layers is None else options.layers
    options = options.with_defaults(
        layers="all",
        text_layers=None if options.lock == "text" else layers,
        lora_alpha=requested.lora and 2.0 * requested.lora,
        head_lr_factor=1.0,
        weight_decay=0.0,
        batch_size=max(2, min(rows, 256 if on_gpu else 32)),
        lr=3e-4 if requested.lora or model.config.image.transformer.width <= 256 else 1e-5,
    )
    return options.with_defaults(chunk_size=fitting_chunk_size(options, model, runtime))


def default_epochs(rows: int) -> float:
    return min(10.0, max(1.0, round(10_000 / rows)))


def _with_compression(requested: ShrinkOptions, base: BaseModels) -> ShrinkOptions:
    """Without a size, or with --speedup, int8 and merging come before any pruning."""
    if requested.speedup is not None and requested.keep == 1:  # as the recipe of a run without a size has it
        requested = requested.replace(keep=None, pick=None)
    prunes = requested.has_size or (requested.asks_for_a_student and requested.speedup is None)
    compresses = requested.speedup is not None or not prunes
    # In floats, the pruned model might be slower than the one that it comes from.
    options = requested.with_defaults(int8=compresses or any(base.model.model.config.int8_blocks), merge=compresses)
    if prunes:
        return options
    if (keep := _keep_for_speed(options, base)) is not None:
        return options.replace(image_keep=keep)
    if not options.compresses:
        raise InputError("With --no-int8 and --no-merge, nothing is left to do. Give --keep or --speedup.")
    if len(base.from_teacher) < len(TOWERS):
        return options.replace(keep=1.0)  # Another teacher has something to teach.
    if requested.asks_for_a_student and requested.steps != 0:
        console.note("The speed is reached without pruning, so nothing needs training.")
    return options.replace(keep=1.0, steps=0, epochs=None, samples=None)


def _keep_for_speed(options: ShrinkOptions, base: BaseModels) -> float | None:
    if options.speedup is None:
        return None
    measure = partial(image_keep_for, options.speedup, base.model, bool(options.int8), bool(options.merge))
    keep = current_world().on_main_process(measure)
    if keep is not None and "image" in (options.lock, options.teacher_tower):
        raise InputError(f"--speedup {options.speedup:g} takes pruning, and the image tower is locked. Ask for less.")
    return keep


def _with_sizes(requested: ShrinkOptions, has_captions: bool, has_texts: bool) -> ShrinkOptions:
    """A tower that is given no size, or that the data cannot teach, is locked."""

    def is_sized(tower: str) -> bool:
        return any(getattr(requested, f"{tower}_{what}") is not None for what in ("keep", "width", "depth"))

    lock = requested.lock or requested.teacher_tower
    if not has_texts and (lock == "image" or is_sized("text")):
        raise InputError("The data has no captions, so only the image tower can be shrunk.")
    if lock is None and not has_captions and not is_sized("text"):
        lock = "text"  # A few class names would leave it unable to read anything else.
    if lock is None and requested.keep is None and sum(map(is_sized, TOWERS)) == 1:
        lock = "text" if is_sized("image") else "image"
    options = requested.replace(lock=lock)
    options.require("the text tower is locked", lock != "text", "text_layers", "text_mask")
    if not requested.has_size:
        return options.replace(keep=0.5)
    options.require("the other tower is locked", len(keep_fractions(options)) > sum(map(is_sized, TOWERS)), "keep")
    return options


def _with_objective(options: ShrinkOptions, base: BaseModels, has_texts: bool) -> ShrinkOptions:
    width = base.config.embed_width
    trained = [name for name in TOWERS if name != options.lock]
    # A locked tower that is not the teacher's has a space of its own, which the other has to stay in.
    near = base.in_teachers_space()
    shares_space = options.lock in near or (options.lock is None and len(near) > 0)
    options.require("the data has no texts", has_texts, "alpha", "distill_weight", "temperature", "learn_temperature")
    if not has_texts and not shares_space:
        raise InputError(
            "Without captions, the image tower can only learn the teacher's embeddings, which the model's text tower "
            "does not match. Add --teacher-tower text, or leave --teacher out."
        )
    options = options.with_defaults(match=_MATCH if shares_space and width == base.teacher.width else 0.0)
    if options.match and width != base.teacher.width:
        raise InputError(f"--match needs embeddings of one width, not the teacher's {base.teacher.width} and {width}.")
    if has_texts:
        options = options.with_defaults(distill_weight=1.0)
    if options.distill_weight:
        options = options.with_defaults(alpha=1.0, learn_temperature=False)
        options = options.with_defaults(temperature=None if options.learn_temperature else 0.02)
    if not (options.match or options.distill_weight) or not trained:
        raise InputError("With --match 0 and no --distill-weight, there is nothing to learn from.")
    return options


def _with_word_rank(options: ShrinkOptions, base: BaseModels) -> tuple[ShrinkOptions, dict[str, TowerSize]]:
    """Also the towers' sizes once the token embeddings are compact."""
    stages = plan_stages(options, base.encoder.model)
    sizes = sizes_of(base.encoder.model)
    text = base.config.text
    first = _text_budget(stages[0])
    last = _text_budget(stages[-1])
    if first is None or last is None:
        options.require("the text tower has no parameter budget", not options.word_rank, "word_rank")
        return options, sizes
    if options.pick not in ("gates", "manual"):
        options = options.with_defaults(word_rank=usual_rank(text, sizes, first, last, is_general(base.encoder.model)))
    if not options.word_rank or (text.compact_words and text.compact_words.rank == options.word_rank):
        return options, sizes
    smaller = sizes | {"text": TowerSize(compacted(text, options.word_rank), base.config.embed_width)}
    before = last.current(whole_sizes(sizes))
    after = last.current(whole_sizes(smaller))
    if text.compact_words or options.word_rank >= text.transformer.width or after >= before:
        raise InputError(f"--word-rank {options.word_rank} would not make the token embeddings smaller. Leave it out.")
    if after < last.parameters:
        raise InputError(f"--word-rank {options.word_rank} alone goes below the size that is asked for. Raise it.")
    return options, smaller


def _text_budget(stage: Stage) -> Budget | None:
    return next((budget for budget in stage.budgets if "text" in budget.towers), None)


def _pick(options: ShrinkOptions, base: BaseModels, sizes: dict[str, TowerSize]) -> str:
    if options.has_shape:
        return "manual"
    budgets = plan_stages(options, base.encoder.model)[-1].budgets
    if not budgets:
        if options.pick != "manual":  # which the run's own recipe has
            options.require("nothing is pruned", False, "pick")
        options.require("nothing is pruned", False, "stages", "layer_choice")
        options.require("nothing is pruned or merged", options.merge, "calibration")
        return "manual"
    if options.pick == "gates":
        for budget in budgets:
            fewest = budget.current({name: TowerLogits(sizes[name], options.gate).fewest() for name in budget.towers})
            if fewest > 1.01 * budget.parameters:
                raise InputError(
                    f"With gates on {' and '.join(options.gate)}, at least {fewest / budget.original:.0%} stays. "
                    "Raise --keep, or add another --gate."
                )
    least_fraction = min(block_fraction(budget, sizes) for budget in budgets)
    is_narrowed = options.pick == "manual" or (options.pick != "one-shot" and "hidden" in options.gate)
    if least_fraction <= 0 and not is_narrowed:
        raise InputError(
            "The embeddings and heads alone are larger than that, so the towers have to get narrower. "
            "Use --pick gates with hidden gates, or --pick manual, or raise --keep."
        )
    if least_fraction >= _LEAST_FRACTION_FOR_ONE_SHOT:
        return "one-shot"
    return "manual" if options.steps == 0 else "one-shot+gates"
