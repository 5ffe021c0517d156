"""`diptych caption`."""

import errno
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from diptych import console
from diptych.commands.config import CaptioningOptions
from diptych.commands.loading import MODELS
from diptych.data.dataset import Skipped
from diptych.data.reading import read_images, warn_of_skipped
from diptych.data.sources.names import Source
from diptych.data.writers.captions import side_files, write_captions
from diptych.data.writers.tables import check_target
from diptych.errors import InputError
from diptych.files import write_new
from diptych.methods.caption.model import Captioner
from diptych.methods.ground.model import Grounded
from diptych.methods.ground.shape import GROUNDED
from diptych.options import as_list

_WRITTEN_TOGETHER = 512  # side files, so that an interrupted job keeps most of its work


def caption(
    model: str | os.PathLike[str] | Captioner | Grounded, files: Source | Sequence[Source], **options: Any
) -> dict[str, Any]:
    """Caption images and videos, given as files, folders or tables. Returns what `diptych caption --json` prints."""
    settings, sources = CaptioningOptions.parse(options), as_list(files)
    settings.check_decoding()
    unused = "text_column", "label_column", "label_level", "class_names", "group"
    settings.require("captioning uses no texts, labels or groups", False, *unused)
    if settings.out is not None:
        if settings.side_files:
            raise InputError("Give --out or --side-files, not both.")
        check_target(settings.out)
    images, skipped = read_images(sources, settings)
    targets: list[Path] = side_files(images) if settings.side_files else []
    captioner: Captioner | Grounded
    if MODELS.kind_of(model) == GROUNDED:
        captioner = MODELS.open(Grounded, model, settings, images)
    else:
        captioner = MODELS.open(Captioner, model, settings, images)
    captioner.rules(settings)
    kept = [str(target) for target in targets if os.path.lexists(target)]
    captions: list[str] = []
    written: list[str] = []
    unwritten: list[Skipped] = []
    if settings.side_files:
        open_ones = [(one, target) for one, target in zip(images, targets, strict=True) if not os.path.lexists(target)]
        images = [image for image, _ in open_ones]
        for start in range(0, len(images), _WRITTEN_TOGETHER):
            captions += captioner.captions_of(images[start : start + _WRITTEN_TOGETHER], settings)
            for (image, target), text in zip(open_ones[start:], captions[start:], strict=False):
                try:
                    (written if write_new(target, f"{text}\n".encode()) else kept).append(str(target))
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
        captions = captioner.captions_of(images, settings)
    if settings.out is not None:
        write_captions(settings.out, images, captions, sources)
        written = [str(settings.out)]
    return {
        "captions": [image.names | {"text": text} for image, text in zip(images, captions, strict=True)],
        "lang": settings.lang or (captioner.languages[0] if isinstance(captioner, Captioner) else None),
        "written": written,
        "kept": kept,
        "skipped": [asdict(entry) for entry in (*skipped, *unwritten)],
    }
