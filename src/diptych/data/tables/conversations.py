"""Conversations about images, as LLaVA's `conversations` or as `messages`, with a row for each answer."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from diptych.data.tables.table import Record, Table, Turns
from diptych.data.text.prose import is_data

_TURNS = ("conversations", "messages")
_IMAGES = ("image", "images")
_OUTPUT_COLUMNS = ("image", "question", "answer", "caption")
_USER_ROLES = ("human", "user")
_ASSISTANT_ROLES = ("gpt", "assistant", "model")
_ROLES = ("system", *_USER_ROLES, *_ASSISTANT_ROLES)
_PLACEHOLDER = re.compile(r"\s*<image>\s*")
_FEWEST_WORDS = 2  # of an answer that can serve as a caption; "yes" cannot


def table_of_answers(table: Table) -> Table | None:
    """None for any other table."""
    turns = next((place for place, name in enumerate(table.columns) if name in _TURNS), None)
    if turns is None or set(_OUTPUT_COLUMNS[1:]) & set(table.columns):
        return None
    if not any(_is_conversation(cell) for _, (cell,) in table.select([turns])):
        return None
    images = [place for place, name in enumerate(table.columns) if name in _IMAGES]
    others = [place for place in range(len(table.columns)) if place != turns and place not in images]

    histories: dict[int, Turns] = {}

    def select(places: Sequence[int]) -> Iterator[Record]:
        number = 0
        left_out = Counter[str]()  # by the reason
        for _, (conversation, *cells) in table.select([turns, *images, *others]):
            listed = [image for cell in cells[: len(images)] for image in _as_list(cell)]
            messages = [message for message in _as_list(conversation) if isinstance(message, dict)]
            shown = listed or [image for message in messages for image in _images_in(message)]
            if reason := _unusable(messages, shown):
                left_out[reason] += 1
                continue
            system = (_text_in(message) for message in messages if _speaker(message) == "system")
            earlier: Turns = tuple(("system", text) for text in system if text)
            for question, answer in list(_exchanges(messages)) or [("", "")]:
                number += 1
                histories[number] = earlier
                earlier += ("user", question), ("assistant", answer)
                row = [shown[0] if shown else None, question, answer, _as_caption(answer), *cells[len(images) :]]
                yield number, [row[place] for place in places]
        remarks = (f"Left out {count:,} of the conversations, since {reason}." for reason, count in left_out.items())
        table.remarks.extend([remark for remark in remarks if remark not in table.remarks])

    columns = [*_OUTPUT_COLUMNS, *(table.columns[place] for place in others)]
    description = f"conversations in {table.description}"
    return replace(
        table, columns=columns, select=select, description=description, unit="answer", images=(), histories=histories
    )


def _is_conversation(cell: Any) -> bool:
    return isinstance(cell, list) and any(
        isinstance(message, dict) and _speaker(message) in _USER_ROLES for message in cell
    )


def _unusable(messages: list[dict[str, Any]], images: list[Any]) -> str:
    if len(images) > 1:
        return "each is about several images"
    if not all(_speaker(message) in _ROLES for message in messages):
        return f"each has a speaker that is none of {', '.join(_ROLES)}"
    return ""


def _exchanges(messages: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    question = ""
    for message in messages:
        if _speaker(message) in _USER_ROLES:
            question = f"{question} {_text_in(message)}".strip()
        elif _speaker(message) in _ASSISTANT_ROLES:
            yield question, _text_in(message)
            question = ""


def _as_caption(answer: str) -> str:
    has_words = len(answer.split()) >= _FEWEST_WORDS or (len(answer) > 4 and not answer.isascii())
    return answer if has_words and not is_data(answer) else ""


def _speaker(message: dict[str, Any]) -> str:
    return str(message.get("from") or message.get("role")).strip().lower()


def _parts(message: dict[str, Any]) -> list[dict[str, Any]]:
    content = message.get("value") or message.get("content")
    return [part if isinstance(part, dict) else {"text": part} for part in _as_list(content)]


def _text_in(message: dict[str, Any]) -> str:
    texts = (str(part["text"]) for part in _parts(message) if part.get("text") is not None)
    return _PLACEHOLDER.sub(" ", " ".join(texts)).strip()


def _images_in(message: dict[str, Any]) -> Iterator[Any]:
    for part in _parts(message):
        image = part.get("image") or part.get("image_url") or part.get("path") or part.get("url")
        if isinstance(image, dict):
            image = image.get("url", image)
        if image:
            yield image.removeprefix("file://") if isinstance(image, str) else image


def _as_list(cell: Any) -> list[Any]:
    if isinstance(cell, list):
        return cell
    return [cell] if cell else []
