"""The instructions that fit a dataset, and each row as a conversation."""

import statistics
from collections.abc import Sequence

from diptych.data.dataset import Dataset, Sample
from diptych.methods.vlm.data import Exchange, Kind, choices_of, kind_of, reply_of
from diptych.metrics.words import words_of
from diptych.shared.vlm.config import Prompts
from diptych.shared.vlm.inference import BE_BRIEF, DESCRIBE, VlmInference
from diptych.shared.vlm.template import Turn

_WORDS_OF_A_BRIEF_ANSWER = 4
_WORDS_OF_A_SHORT_CAPTION = 25
_IN_DETAIL = "Describe this image in detail."
_MOST_CLASSES_OFFERED = 30
_ROWS_MEASURED = 2000


def fitting_prompts(rows: Sequence[Sample], fields: Sequence[str]) -> Prompts:
    """They ask for replies as long as these rows', as one would ask a model that was not tuned."""
    if fields:
        instruction = f"Answer in JSON, with the keys {', '.join(fields)}."
        return Prompts(caption=instruction, question=instruction, fields=tuple(fields))
    caption = question = None
    if words := _usual_words(rows, "caption"):
        caption = DESCRIBE if words <= _WORDS_OF_A_SHORT_CAPTION else _IN_DETAIL
    if words := _usual_words(rows, "question"):
        question = BE_BRIEF if words <= _WORDS_OF_A_BRIEF_ANSWER else ""
    return Prompts(caption=caption, question=question)


def with_instruction(fitting: Prompts, instruction: str | None) -> Prompts:
    """For the untuned model, which is told the task too. Its answers are still to be as brief as the data's."""
    if instruction is None or fitting.fields:
        return fitting
    question = None if fitting.question is None else f"{instruction} {fitting.question}".strip()
    return Prompts(caption=None if fitting.caption is None else instruction, question=question)


def classes_to_offer(dataset: Dataset) -> list[str]:
    """An untuned model cannot know their names. Each costs a reply of its own, so many are not offered."""
    return dataset.classes if len(dataset.classes) <= _MOST_CLASSES_OFFERED else []


def prompts_to_train(fitting: Prompts, earlier: Prompts, instruction: str | None) -> Prompts:
    """A model that goes on keeps those that it knows, unless its fields change."""
    if set(earlier.fields) != set(fitting.fields):
        earlier = Prompts()

    def chosen(needed: str | None, known: str | None) -> str | None:
        if needed is None:
            return known
        return next(text for text in (instruction, known, needed) if text is not None)

    caption = chosen(fitting.caption, earlier.caption)
    return Prompts(caption=caption, question=chosen(fitting.question, earlier.question), fields=fitting.fields)


def turns_of(model: VlmInference, row: Sample, fitting: Prompts | None = None, sees: bool = True) -> list[Turn]:
    """`fitting` is for what the model has no instruction of its own for."""
    stills = model.stills(row.image) if sees else []
    own = model.config.prompts
    fitting = fitting if fitting and model.instruction is None else Prompts()
    details = row.details
    if not isinstance(details, Exchange) or (details.kind == "fields" and not row.caption):
        return [Turn("user", [*stills, model.caption_request(fitting.caption if own.caption is None else None)])]
    if details.kind != "conversation":
        instruction = fitting.question if own.question is None else None
        return model.question_turns(stills, row.caption, choices_of(row), instruction)
    turns = []
    for role, text in (*details.earlier, ("user", row.caption)):
        if role == "user":
            turns.append(Turn("user", [*stills, text or model.caption_request()]))
            stills = []
        else:
            turns.append(Turn(role, [text]))
    return turns


def has_long_answers(rows: Sequence[Sample]) -> bool:
    return max(_usual_words(rows, "question"), _usual_words(rows, "conversation")) > _WORDS_OF_A_BRIEF_ANSWER


def _usual_words(rows: Sequence[Sample], kind: Kind) -> float:
    """Of the replies of this kind; 0 if there are none."""
    own = [row for row in rows if kind_of(row) == kind]
    lengths = [max(1, len(words_of(reply_of(row)))) for row in own[:: 1 + len(own) // _ROWS_MEASURED]]
    return statistics.median(lengths) if lengths else 0
