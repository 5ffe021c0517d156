"""Coloured shapes, and a tiny Stable Diffusion pipeline that learns to paint them from their captions."""

import csv
import string
from collections.abc import Callable
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw
from torch.nn import functional as F

COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 170, 60),
    "blue": (40, 70, 220),
    "yellow": (235, 215, 40),
    "black": (15, 15, 15),
    "purple": (150, 50, 180),
}
SHAPES = ("disc", "square")
CAPTIONS = ("a {} {}", "the {} {}", "an image of a {} {}", "one {} {} on white")
SIDE, WIDTH, TOKENS, BATCH = 16, 32, 32, 24


def drawn(colour: str, shape: str, random: np.random.Generator) -> Image.Image:
    image, (left, top), size = Image.new("RGB", (64, 64), "white"), random.integers(4, 16, 2), random.integers(36, 46)
    draw = ImageDraw.Draw(image)
    (draw.ellipse if shape == "disc" else draw.rectangle)((left, top, left + size, top + size), COLOURS[colour])
    return image.resize((SIDE, SIDE))


def colour_of(image: Image.Image) -> str:
    """The one nearest to the middle of the image, which may also be white."""
    middle, palette = np.median(np.asarray(image, float)[6:10, 6:10], axis=(0, 1)), COLOURS | {"white": (255,) * 3}
    return min(palette, key=lambda name: np.linalg.norm(middle - palette[name]))


def write_shapes(folder: Path) -> None:
    random = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    for part, copies in (("train", 4), ("val", 2)):
        rows = [("image", "caption")]
        for colour, shape, copy in ((c, s, n) for c in COLOURS for s in SHAPES for n in range(copies)):
            drawn(colour, shape, random).save(folder / (name := f"{part}-{colour}-{shape}-{copy}.png"))
            rows += [(name, caption.format(colour, shape)) for caption in CAPTIONS]
        with (folder / f"{part}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)


def train_painter(folder: Path) -> float:
    """Returns the share of its images that have the colour which its own text encoder was asked for."""
    torch.manual_seed(0)
    pipeline, random = _untrained(), np.random.default_rng(1)
    vae, unet, scheduler = pipeline.vae, pipeline.unet, pipeline.scheduler

    def batch() -> tuple[torch.Tensor, list[str]]:
        requested = [(random.choice(list(COLOURS)), random.choice(SHAPES)) for _ in range(BATCH)]
        pixels = torch.from_numpy(np.stack([drawn(*one, random) for one in requested])).permute(0, 3, 1, 2) / 127.5 - 1
        return pixels, [str(random.choice(CAPTIONS)).format(*one) * (random.random() > 0.1) for one in requested]

    def reconstruction() -> torch.Tensor:
        pixels = batch()[0]
        return F.mse_loss(vae.decode(vae.encode(pixels).latent_dist.mode()).sample, pixels)

    def denoising() -> torch.Tensor:
        pixels, texts = batch()
        with torch.no_grad():
            latents = vae.encode(pixels).latent_dist.mode() * vae.config.scaling_factor
        noise, times = torch.randn_like(latents), torch.randint(1000, (BATCH,))
        ids = pipeline.tokenizer(texts, padding="max_length", return_tensors="pt").input_ids
        said = unet(
            scheduler.add_noise(latents, noise, times), times, pipeline.text_encoder(ids).last_hidden_state
        ).sample
        return F.mse_loss(said, scheduler.get_velocity(latents, noise, times))

    _fit(list(vae.parameters()), reconstruction, 400)
    vae.register_to_config(scaling_factor=1 / vae.encode(batch()[0]).latent_dist.mode().std().item())
    _fit([*unet.parameters(), *pipeline.text_encoder.parameters()], denoising, 1500)
    pipeline.save_pretrained(folder)
    requested = [(colour, shape) for colour in COLOURS for shape in SHAPES] * 5
    images = pipeline(
        [f"a {colour} {shape}" for colour, shape in requested], num_inference_steps=10, guidance_scale=2
    ).images
    return float(np.mean([colour_of(image) == colour for image, (colour, _) in zip(images, requested, strict=True)]))


def _untrained() -> diffusers.StableDiffusionPipeline:
    tokens = [
        *string.ascii_lowercase,
        *(one + "</w>" for one in string.ascii_lowercase),
        "<|startoftext|>",
        "<|endoftext|>",
    ]
    ids = {"bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1, "vocab_size": len(tokens)}
    text = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    small = {"norm_num_groups": 4, "layers_per_block": 1}
    coders = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
    return diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=[16, 16], **coders, **small),
        text_encoder=transformers.CLIPTextModel(
            transformers.CLIPTextConfig(max_position_embeddings=TOKENS, **ids, **text)
        ),
        tokenizer=transformers.CLIPTokenizer({one: n for n, one in enumerate(tokens)}, [], model_max_length=TOKENS),
        unet=diffusers.UNet2DConditionModel(
            SIDE // 2, cross_attention_dim=WIDTH, attention_head_dim=2, **blocks, **small
        ),
        scheduler=diffusers.DDIMScheduler(
            clip_sample=False, steps_offset=1, prediction_type="v_prediction", timestep_spacing="trailing"
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def _fit(parameters: list[torch.nn.Parameter], loss: Callable[[], torch.Tensor], steps: int) -> None:
    optimizer = torch.optim.AdamW(parameters, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=steps, pct_start=0.1)
    for _ in range(steps):
        loss().backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
