"""A Transformers object detector of DETR's kind, frozen."""

import os
from collections.abc import Sequence

import torch

from diptych.data.media.images import ImageLike, open_image
from diptych.data.questions.region_stores import Floats
from diptych.errors import InputError, first_line
from diptych.files import digest
from diptych.models.dual_encoder import hash_weights
from diptych.models.importers.kinds import DETECTION
from diptych.models.importers.source import Source
from diptych.models.quieting import quietly
from diptych.models.runtime import Runtime

_LARGEST_SIDE = 1024  # A larger JPEG may be decoded at a reduced size.


class Detector:
    def __init__(self, name: str, runtime: Runtime) -> None:
        import transformers
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        source = Source.open(name)
        source.require(DETECTION, "--detector")
        self.runtime = runtime
        self.folder = source.with_weights().folder
        try:
            with quietly(transformers):
                self._model, loading = transformers.AutoModelForObjectDetection.from_pretrained(
                    os.fspath(self.folder), dtype=torch.float32, trust_remote_code=False, output_loading_info=True
                )
                if loading["missing_keys"]:
                    raise ValueError(f"'{min(loading['missing_keys'])}' is missing from its weights")
                self._processor = AutoImageProcessor.from_pretrained(os.fspath(self.folder), trust_remote_code=False)
        except ImportError as error:
            raise InputError(f"The detector {name} needs more packages. Run: pip install timm torchvision") from error
        except Exception as error:  # Transformers raises many kinds for a folder that it cannot read.
            raise InputError(f"Cannot use {name} as a detector: {first_line(error)}.") from error
        rules = [file.read_bytes() for file in sorted(self.folder.glob("*.json"))]
        self.fingerprint = digest(hash_weights(self._model.float().state_dict()), *rules)
        self._model.to(runtime.device).eval().requires_grad_(False)
        labels = self._model.config.id2label
        self.names = [str(labels.get(number, number)) for number in range(self._model.config.num_labels)]

    @torch.no_grad()
    def detect(self, images: Sequence[ImageLike], most: int) -> list[Floats]:
        """For each, [boxes,columns], surest first: the box, its confidence, the background and the classes."""
        return [self._detect(image)[:most] for image in images]

    def _detect(self, image: ImageLike) -> Floats:
        """Alone, since padding in a batch would move its boxes."""
        inputs = self._processor(open_image(image, _LARGEST_SIDE), return_tensors="pt").to(self.runtime.device)
        outputs = self._model(pixel_values=inputs["pixel_values"])
        logits = outputs.logits[0].float()
        centres, sides = outputs.pred_boxes[0].float().chunk(2, dim=1)
        if logits.shape[1] > len(self.names):  # The last class is "no object".
            classes = logits.softmax(1).roll(1, dims=1)
            confidences = classes[:, 1:].amax(1, keepdim=True)
        else:
            confidences = logits.sigmoid().amax(1, keepdim=True)
            classes = torch.nn.functional.normalize(torch.cat([1 - confidences, logits.sigmoid()], dim=1), p=1, dim=1)
        boxes = torch.cat([centres - sides / 2, centres + sides / 2], dim=1).clamp(0, 1)
        rows = torch.cat([boxes, confidences, classes], dim=1)
        return rows[confidences[:, 0].argsort(descending=True, stable=True)].cpu().numpy()
