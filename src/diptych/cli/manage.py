"""The commands that look after data, model folders and the machine."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import diptych
from diptych.cli import show
from diptych.cli.arguments import Json, Model, Sources, print_result
from diptych.cli.flags import with_flags
from diptych.commands.config import (
    AuditOptions,
    CheckOptions,
    DoctorOptions,
    PackOptions,
)
from diptych.data.dataset import Skipped
from diptych.data.reading import describe_first_skipped
from diptych.exporters.config import ExportOptions, Target


@with_flags(CheckOptions)
def check(*data: Sources, as_json: Json = False, **options: Any) -> None:
    result = diptych.check(data, **options)
    print_result(result, as_json, show.check)
    if not result["samples"]:
        cause = describe_first_skipped([Skipped(**entry) for entry in result["skipped"][:1]])
        raise diptych.InputError(f"{' + '.join(data)} has no usable row. {cause}")


@with_flags(AuditOptions)
def audit(
    *data: Annotated[str, Parameter(help="What to audit: tables, folders or shards, or one index.")],
    out: Annotated[Path, Parameter(help="A new folder for the page and the tables.")],
    as_json: Json = False,
    **options: Any,
) -> None:
    print_result(diptych.audit(data, out=out, **options), as_json, show.audit)


@with_flags(DoctorOptions)
def doctor(*, as_json: Json = False, **options: Any) -> None:
    result = diptych.doctor(**options)
    print_result(result, as_json, show.doctor)
    if failed := [outcome["name"] for outcome in result["checks"] if not outcome["ok"]]:
        raise diptych.TrainingError(f"{len(failed)} of the checks failed. Paste the output into a bug report.")


@with_flags(PackOptions)
def pack(
    *data: Sources,
    out: Annotated[Path, Parameter(help="Write the shards to this new folder.")],
    as_json: Json = False,
    **options: Any,
) -> None:
    print_result(diptych.pack(data, out=out, **options), as_json, show.packed)


def cache(
    *,
    clear: Annotated[
        bool, Parameter(negative=(), help="Delete the cached features, and the indexes of served data.")
    ] = False,
    as_json: Json = False,
) -> None:
    print_result(diptych.cache(clear=clear), as_json, show.cache)


@with_flags(ExportOptions)
def export(
    model: Model,
    /,
    *,
    to: Annotated[Target, Parameter(help="The library or format to export to.")],
    out: Annotated[Path, Parameter(help="Write the exported model to this new folder.")],
    labels: Annotated[
        str | None,
        Parameter(help="Store these classes in an ONNX export: names separated by commas, or a .txt file of them."),
    ] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    print_result(diptych.export(model, to=to, out=out, labels=labels, **options), as_json, show.exported)


def blend(
    model: Model,
    base: Annotated[str, Parameter(help="The base model that MODEL was fine-tuned from.")],
    /,
    *,
    out: Annotated[Path, Parameter(help="Write the blended model to this new folder.")],
    share: Annotated[float, Parameter(help="The base model's fraction of the blended weights, from 0 to 1.")] = 0.5,
    as_json: Json = False,
) -> None:
    print_result(diptych.blend(model, base, out=out, share=share), as_json, show.saved_model)


def push(
    model: Annotated[str, Parameter(help="The model to upload: a run folder or a model folder.")],
    name: Annotated[str, Parameter(help="The repository on the Hugging Face Hub, as user/model.")],
    /,
    *,
    public: Annotated[bool, Parameter(negative=(), help="Upload to a public repository, not a private one.")] = False,
    share_training_text: Annotated[
        bool, Parameter(negative=(), help="Allow a public upload whose files contain text from the training data.")
    ] = False,
    dry_run: Annotated[
        bool, Parameter(negative=(), help="List the files that would be uploaded, and send nothing.")
    ] = False,
    as_json: Json = False,
) -> None:
    result = diptych.push(model, name, public=public, share_training_text=share_training_text, dry_run=dry_run)
    print_result(result, as_json, show.pushed)
