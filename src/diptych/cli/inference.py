"""The commands that run a model."""

import json
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import diptych
from diptych.cli import chat as talking
from diptych.cli import show
from diptych.cli.arguments import Data, Json, Model, Sources, print_result
from diptych.cli.flags import with_flags
from diptych.commands.config import (
    AnyEvalOptions,
    AskOptions,
    CaptioningOptions,
    ChatOptions,
    ClassifyOptions,
    EmbedOptions,
    IndexOptions,
    SearchOptions,
)
from diptych.serving.config import ServeOptions


@with_flags(AnyEvalOptions)
def evaluate(model: Model, data: Data, /, *, as_json: Json = False, **options: Any) -> None:
    print_result(diptych.evaluate(model, data, **options), as_json, show.scores, is_distributed=True)


@with_flags(EmbedOptions)
def embed(
    model: Model,
    data: Annotated[str, Parameter(help="A table, a folder, an image, or a .txt file of texts.")],
    /,
    *,
    out: Annotated[Path, Parameter(help="A .parquet or .npy file.")],
    as_json: Json = False,
    **options: Any,
) -> None:
    print_result(diptych.embed(model, data, out=out, **options), as_json, show.embedding)


@with_flags(ClassifyOptions)
def classify(
    model: Model,
    /,
    *image: Annotated[str, Parameter(help="Images, videos, folders or tables.")],
    labels: Annotated[str, Parameter(help="Names separated by commas, or a .txt file with one on each line.")],
    as_json: Json = False,
    **options: Any,
) -> None:
    from diptych.commands.classify import classify_lazily

    result = classify_lazily(model, image, labels, options)
    predictions = result.pop("predictions")
    if not as_json:
        for one in predictions:
            print(show.prediction(one))
        return
    for number, one in enumerate(predictions):
        print(", " if number else '{"predictions": [', json.dumps(one), sep="", end="")
    print(f"], {json.dumps(result).removeprefix('{')}")


@with_flags(CaptioningOptions)
def caption(
    model: Model,
    /,
    *file: Annotated[str, Parameter(help="Images, videos, folders or tables.")],
    as_json: Json = False,
    **options: Any,
) -> None:
    print_result(diptych.caption(model, file, **options), as_json, show.captions)


@with_flags(AskOptions)
def ask(
    model: Model,
    data: Annotated[str, Parameter(help="An image, or a table of images and texts.")],
    text: Annotated[str | None, Parameter(help="The question or text for one image.")] = None,
    /,
    *,
    as_json: Json = False,
    **options: Any,
) -> None:
    print_result(diptych.ask(model, data, text, **options), as_json, show.answers)


@with_flags(ChatOptions)
def chat(
    model: Model,
    /,
    *message: Annotated[str, Parameter(help="Texts and images, in order. Without any, the chat is interactive.")],
    as_json: Json = False,
    **options: Any,
) -> None:
    printer = None if as_json else talking.Printer()
    result = (
        diptych.chat(model, message, printer, **options)
        if message
        else {"turns": talking.converse(model, options, printer)}
    )
    if printer is None:
        print(json.dumps(result))
    elif message:
        printer.finish(result)


@with_flags(IndexOptions)
def index(
    model: Model,
    /,
    *data: Sources,
    out: Annotated[Path, Parameter(help="The index's folder. The same command brings it up to date.")],
    as_json: Json = False,
    **options: Any,
) -> None:
    print_result(diptych.index(model, data, out=out, **options), as_json, show.indexed)


@with_flags(SearchOptions)
def search(
    index: Annotated[Path, Parameter(help="A folder that `diptych index` wrote.")],
    query: Annotated[str, Parameter(help="A text, or an image.")],
    /,
    *,
    as_json: Json = False,
    **options: Any,
) -> None:
    print_result(diptych.search(index, query, **options), as_json, show.hits)


@with_flags(ServeOptions)
def serve(
    *model_or_index: Annotated[str, Parameter(help="Run folders, model folders, hub names or indexes.")], **options: Any
) -> None:
    diptych.serve(model_or_index, **options)
