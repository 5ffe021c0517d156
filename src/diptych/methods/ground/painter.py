"""A frozen Stable Diffusion pipeline, conditioned by the generation head in place of its own text encoder."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional as F

from diptych.errors import InputError, first_line, require_extra
from diptych.files import read_json, text_path
from diptych.methods.ground.config import PaintingOptions
from diptych.models.hub import PIPELINE_INDEX, diffusion_files, is_local, locate_parts
from diptych.models.quieting import quietly
from diptych.models.runtime import Runtime

PARTS = ("text_encoder", "tokenizer", "unet", "vae", "scheduler", "safety_checker", "feature_extractor")
_LIBRARIES = (None, "diffusers", "transformers", "stable_diffusion")
_AT_ONCE = 4


def locate_painter(name: str, whole: bool) -> Path:
    """Unless it is wanted `whole`, only the text encoder's weights are fetched."""
    folder = locate_parts(name, ())
    index = read_json(folder / PIPELINE_INDEX)
    if (kind := index.get("_class_name")) != "StableDiffusionPipeline":
        raise InputError(f"{name} is a {kind}. A painter is a StableDiffusionPipeline, of version 1.x or 2.x.")
    parts = {part: entry for part, entry in index.items() if isinstance(entry, list) and entry and entry[0] is not None}
    if custom := [part for part, entry in parts.items() if entry[0] not in _LIBRARIES]:
        raise InputError(f"The {custom[0]} of {name} needs code of its own, which Diptych does not run.")
    if is_local(name) and (bare := [part for part in ("unet", "vae") if not diffusion_files(folder / part)]):
        raise InputError(f"{name} has no weights in {bare[0]}/, so it could never paint.")
    weighted = ("unet", "vae", "safety_checker") if whole else ("text_encoder",)
    return text_path(locate_parts(name, [part for part in weighted if part in parts]))


def import_diffusers() -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    return require_extra("diffusers", "paint")


def condition_width(name: str) -> object:
    return read_json(locate_parts(name, ()) / "unet" / "config.json").get("cross_attention_dim")


class Painter:
    def __init__(self, name: str, runtime: Runtime) -> None:
        """It is loaded when it first paints."""
        self.name = name
        self._runtime = runtime

    def paint(
        self, conditions: Tensor, empty: Tensor, seeds: Sequence[int], options: PaintingOptions
    ) -> list[Image | None]:
        """An image for each of `conditions` [n,tokens,width], which are padded with zeros to the length of `empty`.

        It is None where the pipeline's safety checker has blacked it out.
        """
        pipeline = self._pipeline
        images = list[Image | None]()
        conditions = F.pad(conditions, (0, 0, 0, len(empty) - conditions.shape[1])).to(pipeline.dtype)
        for start in range(0, len(seeds), _AT_ONCE):
            batch = conditions[start : start + _AT_ONCE]
            painted = pipeline(
                prompt_embeds=batch,
                negative_prompt_embeds=empty.to(batch).expand_as(batch),
                num_inference_steps=options.paint_steps,
                guidance_scale=options.guidance,
                generator=[torch.Generator().manual_seed(seed) for seed in seeds[start : start + _AT_ONCE]],
            )
            flags = painted.nsfw_content_detected or [False] * len(batch)
            images += [None if is_flagged else image for image, is_flagged in zip(painted.images, flags, strict=True)]
        return images

    @cached_property
    def _pipeline(self) -> Any:
        import transformers

        diffusers = import_diffusers()
        folder = locate_painter(self.name, whole=True)
        try:
            with quietly(diffusers), quietly(transformers):
                pipeline = diffusers.StableDiffusionPipeline.from_pretrained(
                    os.fspath(folder), text_encoder=None, tokenizer=None, local_files_only=True
                ).to(self._runtime.device, self._runtime.dtype)
        except Exception as error:  # diffusers raises many kinds for a folder that it cannot read.
            raise InputError(f"Cannot load the painter {self.name}: {first_line(error).rstrip('.')}.") from error
        pipeline.set_progress_bar_config(disable=True)
        return pipeline
