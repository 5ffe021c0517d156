"""The commands that run a model."""

import json
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import diptych
from diptych.allocator import without_collecting
from diptych.cli import show
from diptych.cli.arguments import Data, Json, Model, Sources, print_result
from diptych.cli.chat import Printer, converse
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
from diptych.indexing.quick_import import trim_lancedb_import
from diptych.serving.config import ServeOptions


@with_flags(AnyEvalOptions)
def evaluate(model: Model, data: Data, /, *, as_json: Json = False, **options: Any) -> None:
    print_result(diptych.evaluate(model, data, **options), as_json, show.scores, is_distributed=True)


@with_flags(EmbedOptions)
def embed(
    model: Model,
    data: Annotated[str, Parameter(help="What to embed: a table, a folder, an image, or a .txt file of texts.")],
    /,
    *,
    out: Annotated[Path, Parameter(help="Write the embeddings to this .parquet or .npy file.")],
    as_json: Json = False,
    **options: Any,
) -> None:
    print_result(diptych.embed(model, data, out=out, **options), as_json, show.embedding)


@with_flags(ClassifyOptions)
def classify(
    model: Model,
    /,
    *image: Annotated[str, Parameter(help="What to classify: images, videos, folders or tables.")],
    labels: Annotated[
        str | None,
        Parameter(
            help="The class names, separated by commas, or a .txt file with a name per line. "
            "Default: those that the model was trained or exported with."
        ),
    ] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    from diptych.commands.classify import classify_lazily

    result = classify_lazily(model, image, labels, options)
    if "written" in result:
        print_result(result, as_json, show.labelled)
        return
    predictions = result.pop("predictions")
    if not as_json:
        for prediction in predictions:
            print(show.prediction(prediction))
        return
    # The JSON is printed piece by piece, so that the predictions need not fit in memory.
    for number, prediction in enumerate(predictions):
        print(", " if number else '{"predictions": [', json.dumps(prediction), sep="", end="")
    print(f"], {json.dumps(result).removeprefix('{')}")


@with_flags(CaptioningOptions)
def caption(
    model: Model,
    /,
    *file: Annotated[str, Parameter(help="What to caption: images, videos, folders or tables.")],
    as_json: Json = False,
    **options: Any,
) -> None:
    print_result(diptych.caption(model, file, **options), as_json, show.captions)


@with_flags(AskOptions)
def ask(
    model: Model,
    data: Annotated[str, Parameter(help="The image to ask about, or a table of images and texts.")],
    text: Annotated[str | None, Parameter(help="The question or text, when DATA is a single image.")] = None,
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
    *message: Annotated[
        str, Parameter(help="The message's texts and images, in order. Without any, the chat is interactive.")
    ],
    as_json: Json = False,
    **options: Any,
) -> None:
    printer = None if as_json else Printer()
    if message:
        result = diptych.chat(model, message, printer, **options)
    else:
        result = {"turns": converse(model, options, printer)}
    if printer is None:
        print(json.dumps(result))
    elif message:
        printer.finish(result)


@with_flags(IndexOptions)
def index(
    model: Model,
    /,
    *data: Sources,
    out: Annotated[Path, Parameter(help="The folder of the index. Running the command again updates it.")],
    as_json: Json = False,
    **options: Any,
) -> None:
    print_result(diptych.index(model, data, out=out, **options), as_json, show.indexed)


@with_flags(SearchOptions)
def search(
    index: Annotated[Path, Parameter(help="The index to search: a folder that `diptych index` wrote.")],
    query: Annotated[str, Parameter(help="The text or image to search by.")],
    /,
    *,
    as_json: Json = False,
    **options: Any,
) -> None:
    with without_collecting():
        trim_lancedb_import()
        print_result(diptych.search(index, query, **options), as_json, show.hits)


@with_flags(ServeOptions)
def serve(
    *served: Annotated[str, Parameter(help="What to serve: models, indexes, and folders or tables of images.")],
    **options: Any,
) -> None:
    diptych.serve(served, **options)
