"""UNITER's text stores, whose texts are already tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from diptych.data.details import Details, Task, Text, plain
from diptych.data.questions.answers import read_answer_list
from diptych.data.questions.arrays import Lmdb
from diptych.data.rows import Listing, Row
from diptych.errors import InputError, first_line
from diptych.files import read_json


@dataclass(frozen=True)
class StoreTokens:
    """What a store says about its tokenizer."""

    name: str | None
    start: object
    end: object
    size: int | None  # where its ordinary tokens end


def store_tokens(path: Path) -> StoreTokens:
    meta = read_json(path / "meta.json")
    name = meta.get("bert") or meta.get("tokenizer") or meta.get("toker")
    span = meta.get("v_range")
    size = span[-1] if isinstance(span, list) and span and isinstance(span[-1], int) else None
    return StoreTokens(name if isinstance(name, str) else None, meta.get("CLS"), meta.get("SEP"), size)


def list_text_store(path: Path, task: Task, answers: Sequence[str]) -> Listing:
    store = Lmdb(path)
    rows = []
    candidates = (path / "id2len.json", path / "id2len_qa.json")
    listed = next((file for file in candidates if file.is_file()), None)
    if task == "vqa" and (names := path / "ans2label.json").is_file():
        answers = read_answer_list(names)
    for number, key in enumerate(read_json(listed) if listed else store.keys(), start=1):
        try:
            rows.append(_row(key, store.record(key), task, answers))
        except InputError:
            raise
        except (KeyError, ValueError, TypeError, IndexError, AttributeError) as error:
            fix = " Put ans2label.json into the store." if task == "vqa" and not answers else ""
            raise InputError(
                f"The entry '{key}' of {path} does not fit --task {task}: {first_line(error)}.{fix}"
            ) from error
        rows[-1].line = number
    roles = {"image", "text", "choices"}
    if any(row.label or row.details.answers or row.details.choice is not None for row in rows):
        roles |= {"answer", "label"}
    return Listing(rows, frozenset(roles), "a text store", "Its entries have no targets.", unit="entry")


def _row(key: str, record: dict[str, Any], task: Task, answers: Sequence[str]) -> Row:
    details = Details(key, text=_whole(record["input_ids"]))
    target = record.get("target")
    label = ""
    given, image = ("", record["img_fname"]) if isinstance(record["img_fname"], str) else record["img_fname"]
    if "input_ids_as" in record:
        choices, rationales = (tuple(map(_whole, record[f"input_ids_{kind}"])) for kind in ("as", "rs"))
        choice = _place(record.get("qa_target"), choices)
        rationale = _place(record.get("qar_target"), rationales)
        details = replace(details, layout="vcr", choices=choices, choice=choice, rationales=rationales)
        details = replace(details, rationale=rationale, given_regions=given)
    elif "input_ids_lang1" in record:
        text, translation = (_words(record, language) for language in ("lang1", "lang2"))
        aligned = (record.get("lang1_lang2_walign") or {}).items()
        links = tuple((int(word), int(other)) for word, others in aligned for other in others)
        if not all(0 <= first < len(text) and 0 <= second < len(translation) for first, second in links):
            raise IndexError("its alignment points past the last word")
        details = replace(details, text=text, translation=translation, alignment=links)
    elif task == "vqa":
        scored = zip(target["labels"], target["scores"], strict=True) if target else ()
        soft = sorted(((answers[place], float(score)) for place, score in scored), key=lambda pair: -pair[1])
        if target and not soft:
            # An answer outside the list has left no trace, and the question still counts.
            soft = [("", 0.0)]
        details = replace(details, layout="vqa", answers=tuple(soft))
    elif task == "classify":
        details = replace(details, layout="memes")
        label = "" if target is None else str(int(target))
    return Row(str(image), plain(details.text), label, details=details)


def _whole(ids: Any) -> Text:
    tokens = tuple(map(int, ids))
    if min(tokens, default=0) < 0:
        raise ValueError("a token is negative")
    return (tokens,)


def _place(target: Any, choices: tuple[Text, ...]) -> int | None:
    if target is not None and target >= len(choices):
        raise IndexError("its target names no choice")
    return None if target is None or target < 0 else int(target)


def _words(record: dict[str, Any], language: str) -> Text:
    ids = record[f"input_ids_{language}"]
    offsets = record.get(f"word2ids_{language}")
    if not offsets:
        return _whole(ids)
    words = [offsets[number] for number in sorted(offsets, key=int)] if isinstance(offsets, dict) else offsets
    return tuple(_whole([ids[place] for place in word])[0] for word in words)
