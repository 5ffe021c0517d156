"""`diptych export`."""

import importlib.util
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast, get_args

from diptych.commands.torch_models import MODELS
from diptych.data.text.labels import label_names
from diptych.errors import InputError, first_line, suggest
from diptych.exporters.config import EXPORT_TITLE, ExportOptions, Target
from diptych.exporters.parity import MIN_COSINE, MIN_INT8_COSINE, Reader, measure_parity
from diptych.exporters.target import Written, refusal
from diptych.exporters.to_onnx import read_onnx, require_onnx, write_onnx
from diptych.exporters.to_open_clip import OpenClipReader, write_open_clip
from diptych.exporters.to_transformers import TransformersReader, write_transformers
from diptych.files import refuse_used, staged, text_path
from diptych.methods.vlm.export import export_vlm
from diptych.methods.vlm.loader import VlmLoader
from diptych.models.dual_encoder import DualEncoder, count_parameters
from diptych.models.encoder import Encoder, Pretrained
from diptych.models.folder import LABELS_FILE, write_labelling
from diptych.models.folder_kinds import VLM
from diptych.models.labelling import check_labels
from diptych.models.privacy import HUBS_LEFT_OUT
from diptych.shared.vlm.model import VisionLanguageModel
from diptych.training.lineage import Name

_READERS: dict[str, Callable[[Path], Reader]] = {
    "transformers": TransformersReader,
    "open_clip": OpenClipReader,
    "onnx": read_onnx,
}


def export(
    model: str | os.PathLike[str] | Encoder | VisionLanguageModel,
    *,
    to: Target,
    out: str | os.PathLike[str],
    labels: str | Sequence[str] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Write a model for Transformers, open_clip or ONNX, and check that the copy gives the same outputs.

    An ONNX export stores `labels`, which have the forms that `classify` takes.
    """
    requested = ExportOptions.parse(options)
    targets = get_args(Target)
    if to not in targets:
        raise InputError(f"Unknown --to '{to}'.{suggest(str(to), targets)} Choose from: {', '.join(targets)}.")
    requested.require("only --to onnx is quantised", to == "onnx", "int8")
    requested.require("only --to onnx can hold one tower", to == "onnx", "tower")
    names = [] if labels is None else _stored_labels(labels, to, requested)
    folder = Path(out).resolve()
    refuse_used(folder)
    if to == "onnx":
        require_onnx()
    if not isinstance(model, Encoder) and MODELS.kind_of(model) == VLM:
        if to != "transformers":
            raise InputError(f"A vision-language model is exported --to transformers, not {to}.")
        requested.require("a vision-language model has no correction for hubs", False, "share_training_text")
        name = model if isinstance(model, str | os.PathLike) else model.origin
        return {"out": os.fspath(out), "to": to} | export_vlm(VlmLoader(MODELS).parts(name), folder)
    pretrained = _on_the_cpu(model) if isinstance(model, Encoder) else MODELS.dual_encoder(cast(Name, model))
    if pretrained.head is not None and to != "onnx":
        raise refusal(to, "it is a classifier")
    requested.require("a classifier needs the image tower", not pretrained.head or "image" in requested.towers, "tower")
    if pretrained.head is not None and names:
        raise InputError("--labels would have no effect: a classifier has its own classes.")
    if labels is None and pretrained.head is None and "image" in requested.towers:
        names = list(pretrained.model.config.labels)
    requested.require(
        "only --to onnx holds a correction for hubs", to == "onnx" and pretrained.hubs, "share_training_text"
    )
    leaves_hubs = pretrained.hubs is not None and not requested.share_training_text
    if leaves_hubs:
        pretrained = replace(pretrained, hubs=None)
    writers: dict[str, Callable[[Pretrained, Path], Written]] = {
        "transformers": write_transformers,
        "open_clip": write_open_clip,
        "onnx": partial(write_onnx, int8=requested.int8, towers=requested.towers, labels=names),
    }
    with staged(folder) as draft:
        draft.mkdir()
        written = writers[to](pretrained, text_path(draft))
        parity = None
        notes = list(written.notes)
        if pretrained.head is not None:
            notes.append("It holds each class's name, and the mean embedding of its images.")
        if leaves_hubs:
            notes.append(HUBS_LEFT_OUT if to == "onnx" else "The model's correction for hubs is left out.")
        if to != "onnx":
            write_labelling(draft, pretrained.model)
            if value_range := pretrained.model.config.image.preprocess.value_range:
                notes.append("Scale an image of over 8 bits first: {:g} is black, and {:g} white.".format(*value_range))
        if to == "open_clip" and importlib.util.find_spec("open_clip") is None:
            notes.append("open_clip is not installed, so parity was not checked.")
        else:
            parity = _checked_parity(written.expected, text_path(draft), to, requested)
        (draft / "README.md").write_text(_card(to, requested.int8, written.usage, parity, notes), encoding="utf-8")
        sizes = {file.name: file.stat().st_size for file in sorted(draft.iterdir())}
        refuse_used(folder)  # Exporting takes a while, and `staged` would replace what has appeared since.
    return {
        "out": os.fspath(out),
        "to": to,
        "files": list(sizes),
        "bytes": sum(sizes.values()),
        "parameters": count_parameters(pretrained.model),
        "exported_parameters": written.parameters,
        "parity": parity,
        "notes": notes,
    }


def _stored_labels(labels: str | Sequence[str], to: Target, options: ExportOptions) -> list[str]:
    if to != "onnx":
        raise InputError("--labels would have no effect: only --to onnx stores classes.")
    if options.tower == "text":
        raise InputError("--labels would have no effect: --tower text cannot classify images.")
    names = label_names(labels)
    check_labels(names, multi_label=True)  # One label is enough for that use.
    return names


def _on_the_cpu(encoder: Encoder) -> Pretrained:
    weights = {name: tensor.cpu() for name, tensor in encoder.model.state_dict().items()}
    return Pretrained(
        DualEncoder.with_weights(encoder.model.config, weights), encoder.tokenizer, encoder.head, encoder.hubs
    )


def _checked_parity(expected: Pretrained, draft: Path, to: str, options: ExportOptions) -> dict[str, float]:
    int8 = options.int8
    if int8:
        advice = "Leave out --int8."
    elif to == "onnx":
        advice = "Check the model's weights."
    else:
        advice = "Try --to onnx."
    try:
        parity = measure_parity(expected, _READERS[to](draft), options.towers)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # The target libraries raise many kinds.
        raise InputError(
            f"The installed {to} cannot run this export, so nothing was written: {first_line(error)} Upgrade it."
        ) from error
    least = MIN_INT8_COSINE if int8 else MIN_COSINE
    for kind, cosine in parity.items():
        if not cosine >= least:  # NaN fails too
            raise InputError(
                f"The {to} export embeds {kind} at a cosine of {cosine:.4f} to this model's, below {least}, "
                f"so nothing was written. {advice}"
            )
    return parity


def _card(to: str, int8: bool, usage: str, parity: dict[str, float] | None, notes: list[str]) -> str:
    facts = list(notes)
    if to != "onnx":
        facts.append(
            f"To label images, embed each class name in the `templates` of `{LABELS_FILE}`, take their mean at unit "
            "length, and multiply the cosines by its `label_scale`."
        )
    if parity is not None:
        cosines = ", ".join(f"{cosine:.5f} for {kind}" for kind, cosine in parity.items())
        facts.append(f"Lowest cosine to the original: {cosines}.")
    title = f"{EXPORT_TITLE} to {to}{', in int8' if int8 else ''}"
    listed = "".join(f"- {fact}\n" for fact in facts)
    return f"{title}\n\nIt embeds images and texts into one space. `FOLDER` is this folder's path.\n\n{usage}\n{listed}"
