"""The commands. Their flags come from the typed configs, and nothing here imports torch."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter

import diptych
from diptych.cli import show, talking
from diptych.cli.flags import flags_of
from diptych.data.dataset import Skipped
from diptych.data.reading import describe_first_skipped
from diptych.engine.cluster import find_seat
from diptych.engine.config import MachineOptions
from diptych.exporters.config import ExportOptions, Target
from diptych.methods.caption.config import CaptionOptions
from diptych.methods.clip.config import ClipOptions
from diptych.methods.fusion.config import FusionOptions
from diptych.methods.ground.config import GroundOptions
from diptych.methods.shrink.config import ShrinkOptions
from diptych.options import Options
from diptych.workflows.config import (
    AskOptions,
    CaptioningOptions,
    ChatOptions,
    CheckOptions,
    ClassifyOptions,
    EmbedOptions,
    EvalOptions,
    IndexOptions,
    PackOptions,
    SearchOptions,
)

app = App(
    name="diptych",
    help="Train, shrink, score and run vision-language models on your own pictures and text.",
    version=diptych.__version__,
    help_format="plaintext",
    result_action="return_value",
    suppress_keyboard_interrupt=False,
    default_parameter=Parameter(negative_iterable=(), negative_none=()),
)
train = App(name="train", help="Train a model.")
app.command(train)

Model = Annotated[str, Parameter(help="A run folder, one of its checkpoints, a model folder or a hub name.")]
Data = Annotated[str, Parameter(help="A table, a folder, or shards by a pattern in quotes or a URL.")]
Sources = Annotated[str, Parameter(help="Tables, folders or shards.")]
Recipe = Annotated[Path | None, Parameter(help="A TOML or YAML file of options. Flags override it.")]
Json = Annotated[bool, Parameter(name="--json", negative=(), help="Print the result as one JSON object.")]


def _print(
    result: dict[str, Any], as_json: bool, describe: Callable[[dict[str, Any]], str], has_team: bool = False
) -> None:
    if has_team and (seat := find_seat()) is not None and seat.rank > 0:
        return
    print(json.dumps(result) if as_json else describe(result))


def _command(group: App, options: type[Options], name: str | None = None) -> Callable[[Callable[..., None]], object]:
    return lambda function: group.command(flags_of(options, function), name=name)


@_command(app, MachineOptions)
def demo(
    *,
    out: Annotated[Path, Parameter(help="The run folder.")] = Path("runs/demo"),
    as_json: Json = False,
    **options: Any,
) -> None:
    """Fine-tune SigLIP on emoji in a few minutes, and show the gain."""
    _print(diptych.demo(out, **options), as_json, show.demo)


@_command(app, CheckOptions)
def check(*data: Sources, as_json: Json = False, **options: Any) -> None:
    """Show how the data is read, and name what is unusable."""
    result = diptych.check(data, **options)
    _print(result, as_json, show.check)
    if not result["samples"]:
        cause = describe_first_skipped([Skipped(**entry) for entry in result["skipped"][:1]])
        raise diptych.InputError(f"{' + '.join(data)} has no usable row. {cause}")


@_command(app, PackOptions)
def pack(
    *data: Sources, out: Annotated[Path, Parameter(help="A new folder.")], as_json: Json = False, **options: Any
) -> None:
    """Write resized WebDataset shards, which load fast and can be streamed."""
    _print(diptych.pack(data, out=out, **options), as_json, show.packed)


@app.command
def cache(
    *, clear: Annotated[bool, Parameter(negative=(), help="Delete the cached features.")] = False, as_json: Json = False
) -> None:
    """Show or empty the feature cache."""
    _print(diptych.cache(clear=clear), as_json, show.cache)


@_command(train, ClipOptions)
def clip(
    *data: Sources,
    recipe: Recipe = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Train or fine-tune CLIP or SigLIP, and measure whether it helped."""
    _print(diptych.train_clip(data or None, recipe=recipe, **options), as_json, show.training, has_team=True)


@_command(train, CaptionOptions, name="caption")
def train_caption(
    *data: Annotated[str, Parameter(help="A sentence on each line, a column for each language, or pairs.")],
    recipe: Recipe = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Train a captioner for pictures and videos, from text alone or from pairs."""
    _print(diptych.train_caption(data or None, recipe=recipe, **options), as_json, show.training, has_team=True)


@_command(train, FusionOptions, name="fusion")
def train_fusion(
    *data: Annotated[str, Parameter(help="Tables, the files of VQA, VCR or Hateful Memes, or text stores.")],
    recipe: Recipe = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Train a model that reads a picture and a text together: to answer, choose, classify or rerank."""
    _print(diptych.train_fusion(data or None, recipe=recipe, **options), as_json, show.training, has_team=True)


@_command(train, GroundOptions, name="ground")
def train_ground(*data: Sources, recipe: Recipe = None, as_json: Json = False, **options: Any) -> None:
    """Teach a frozen language model to read pictures, and to answer with found or generated ones."""
    _print(diptych.train_ground(data or None, recipe=recipe, **options), as_json, show.training, has_team=True)


@_command(app, ShrinkOptions)
def shrink(
    model: Annotated[str | None, Parameter(help="A run folder, a model folder or a hub name.")] = None,
    /,
    *data: Sources,
    recipe: Recipe = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Make a model smaller and faster, and measure what that costs."""
    _print(diptych.shrink(model, data or None, recipe=recipe, **options), as_json, show.training, has_team=True)


@_command(app, EvalOptions, name="eval")
def evaluate(model: Model, data: Data, /, *, as_json: Json = False, **options: Any) -> None:
    """Score a model: recall on captions, accuracy on labels and answers, CIDEr of written captions."""
    _print(diptych.evaluate(model, data, **options), as_json, show.scores, has_team=True)


@_command(app, EmbedOptions)
def embed(
    model: Model,
    data: Annotated[str, Parameter(help="A table, a folder, a picture, or a .txt file of texts.")],
    /,
    *,
    out: Annotated[Path, Parameter(help="A .parquet or .npy file.")],
    as_json: Json = False,
    **options: Any,
) -> None:
    """Write a vector for each picture or text."""
    _print(diptych.embed(model, data, out=out, **options), as_json, show.embedding)


@_command(app, ClassifyOptions)
def classify(
    model: Model,
    /,
    *image: Annotated[str, Parameter(help="Pictures, videos, folders or tables.")],
    labels: Annotated[str, Parameter(help="Names separated by commas, or a .txt file with one on each line.")],
    as_json: Json = False,
    **options: Any,
) -> None:
    """Pick a label for each picture, or every label that fits."""
    _print(diptych.classify(model, image, labels=labels, **options), as_json, show.predictions)


@_command(app, CaptioningOptions)
def caption(
    model: Model,
    /,
    *file: Annotated[str, Parameter(help="Pictures, videos, folders or tables.")],
    as_json: Json = False,
    **options: Any,
) -> None:
    """Write a caption for each picture or video."""
    _print(diptych.caption(model, file, **options), as_json, show.captions)


@_command(app, AskOptions)
def ask(
    model: Model,
    data: Annotated[str, Parameter(help="A picture, or a table of pictures and texts.")],
    text: Annotated[str | None, Parameter(help="The question or text for one picture.")] = None,
    /,
    *,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Answer a question about a picture, or every row of a table."""
    _print(diptych.ask(model, data, text, **options), as_json, show.answers)


@_command(app, ChatOptions)
def chat(
    model: Model,
    /,
    *message: Annotated[str, Parameter(help="Texts and pictures, in order. Without any, the chat is interactive.")],
    as_json: Json = False,
    **options: Any,
) -> None:
    """Talk with a grounded model, in texts and pictures."""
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


@_command(app, IndexOptions)
def index(
    model: Model,
    /,
    *data: Sources,
    out: Annotated[Path, Parameter(help="The index's folder. The same command brings it up to date.")],
    as_json: Json = False,
    **options: Any,
) -> None:
    """Make pictures searchable, with the columns of their table."""
    _print(diptych.index(model, data, out=out, **options), as_json, show.indexed)


@_command(app, SearchOptions)
def search(
    index: Annotated[Path, Parameter(help="A folder that `diptych index` wrote.")],
    query: Annotated[str, Parameter(help="A text, or a picture.")],
    /,
    *,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Find pictures in an index, by a text or by a picture."""
    _print(diptych.search(index, query, **options), as_json, show.hits)


@_command(app, ExportOptions)
def export(
    model: Model,
    /,
    *,
    to: Annotated[Target, Parameter(help="The library or format.")],
    out: Annotated[Path, Parameter(help="A new folder.")],
    as_json: Json = False,
    **options: Any,
) -> None:
    """Write a model for Transformers, open_clip or ONNX, and check the copy."""
    _print(diptych.export(model, to=to, out=out, **options), as_json, show.exported)


@app.command
def blend(
    model: Model,
    base: Annotated[str, Parameter(help="The model that it was fine-tuned from.")],
    /,
    *,
    out: Annotated[Path, Parameter(help="A new model folder.")],
    share: Annotated[float, Parameter(help="The base's share of the mix.")] = 0.5,
    as_json: Json = False,
) -> None:
    """Mix a fine-tuned model with its base, to undo some forgetting."""
    _print(diptych.blend(model, base, out=out, share=share), as_json, show.saved_model)
