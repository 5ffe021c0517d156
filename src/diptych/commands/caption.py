"""`diptych caption`."""

import errno
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from diptych import console
from diptych.commands.config import CaptioningOptions
from diptych.commands.torch_models import Model, fields_in, open_writer
from diptych.data.dataset import Skipped
from diptych.data.reading import read_images, warn_of_skipped
from diptych.data.sources.names import Source
from diptych.data.writers.captions import side_files, write_captions
from diptych.data.writers.tables import check_target
from diptych.errors import InputError
from diptych.files import write_new
from diptych.methods.caption.model import Captioner
from diptych.options import as_list

_WRITTEN_TOGETHER = 512  # side files, so that an interrupted job keeps most of its work


def caption(model: str | os.PathLike[str] | Model, files: Source | Sequence[Source], **options: Any) -> dict[str, Any]:
    """Caption images and videos, given as files, folders or tables. Returns what `diptych caption --json` prints."""
    requested = CaptioningOptions.parse(options)
    sources = as_list(files)
    requested.check_decoding()
    unused = "text_column", "label_column", "label_level", "class_names", "group"
    requested.require("captioning uses no texts, labels or groups", False, *unused)
    if requested.out is not None:
        if requested.side_files:
            raise InputError("Give --out or --side-files, not both.")
        check_target(requested.out)
    images, skipped = read_images(sources, requested)
    targets: list[Path] = side_files(images) if requested.side_files else []
    captioner = open_writer(model, Captioner, requested, images)
    captioner.rules(requested)
    kept = [str(target) for target in targets if os.path.lexists(target)]
    captions: list[str] = []
    written: list[str] = []
    unwritten: list[Skipped] = []
    if requested.side_files:
        pending = [
            (image, target) for image, target in zip(images, targets, strict=True) if not os.path.lexists(target)
        ]
        images = [image for image, _ in pending]
        for start in range(0, len(images), _WRITTEN_TOGETHER):
            captions += captioner.captions_of(images[start : start + _WRITTEN_TOGETHER], requested)
            for (image, target), text in zip(pending[start:], captions[start:], strict=False):
                try:
                    if write_new(target, f"{text}\n".encode()):
                        written.append(str(target))
                    else:
                        kept.append(str(target))
                except OSError as error:
                    if error.errno in (errno.ENOSPC, errno.EDQUOT):
                        raise
                    unwritten.append(Skipped(image.name, f"cannot write {target.name}: {error.strerror}"))
        warn_of_skipped(unwritten, "the side files")
        if kept:
            console.warn(
                f"Left {console.counted(len(kept), 'side file')} unchanged, such as {console.one_line(kept[0])}."
            )
    else:
        captions = captioner.captions_of(images, requested)
    if requested.out is not None:
        write_captions(requested.out, images, captions, sources)
        written = [str(requested.out)]
    return {
        "captions": [
            image.names | {"text": text} | fields_in(captioner, text)
            for image, text in zip(images, captions, strict=True)
        ],
        "lang": requested.lang or (captioner.languages[0] if isinstance(captioner, Captioner) else None),
        "written": written,
        "kept": kept,
        "skipped": [asdict(entry) for entry in (*skipped, *unwritten)],
    }
