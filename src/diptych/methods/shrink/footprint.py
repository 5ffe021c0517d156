"""What a model costs to keep and to run."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from diptych import console
from diptych.data.media.images import ImageLike, open_image
from diptych.models import prepacked
from diptych.models.dual_encoder import count_parameters
from diptych.models.encoder import Encoder
from diptych.models.int8_weights import stored_bytes
from diptych.models.transformers_encoder import AnyEncoder

_ROUNDS = 3
_BYTES_PER_PARAMETER = 4


def measure_footprints(
    models: Mapping[str, AnyEncoder], images: Sequence[ImageLike], texts: Sequence[str]
) -> dict[str, dict[str, float]]:
    """The models take turns, so that all meet the same state of the machine. Decoding is left out."""
    inputs: dict[str, Sequence[Any]] = {"image": [open_image(image, 512) for image in images], "text": texts}
    jobs: dict[tuple[str, str], Callable[[Any], object]] = {
        (name, kind): model.embed_images if kind == "image" else model.embed_texts
        for kind in inputs
        for name, model in models.items()
    }
    seconds: dict[tuple[str, str, bool], list[float]] = defaultdict(list)
    footprints = {name: _size(model) for name, model in models.items()}
    with console.silenced():
        for (name, kind), embed in jobs.items():
            model = models[name]
            # int8 and the fused attention kernel would hide their products from the counter.
            in_floats = model.with_int8(False) if isinstance(model, Encoder) else model
            model.model.requires_grad_(False)  # The counter's hooks fail on views of trainable weights.
            with (
                sdpa_kernel(SDPBackend.MATH),
                FlopCounterMode(display=False, custom_mapping=prepacked.flop_rules()) as counter,
            ):
                (in_floats.embed_images if kind == "image" else in_floats.embed_texts)(inputs[kind][:1])
            footprints[name][f"{kind}_flops"] = counter.get_total_flops()
            embed(inputs[kind][:1])  # Setting int8 up is not timed.
        for _ in range(_ROUNDS):
            for (name, kind), embed in jobs.items():
                for is_alone in (False, True):
                    began = time.perf_counter()
                    embed(inputs[kind][:1] if is_alone else inputs[kind])
                    seconds[name, kind, is_alone].append(time.perf_counter() - began)
    for name, kind in jobs:
        footprints[name][f"{kind}_latency_ms"] = round(1000 * statistics.median(seconds[name, kind, True]), 2)
        footprints[name][f"{kind}s_per_second"] = round(
            len(inputs[kind]) / statistics.median(seconds[name, kind, False]), 2
        )
    return footprints


def _size(encoder: AnyEncoder) -> dict[str, float]:
    parameters = count_parameters(encoder.model)
    size: dict[str, float] = {"parameters": parameters, "bytes": _BYTES_PER_PARAMETER * parameters}
    if isinstance(encoder, Encoder):
        size["bytes"] = stored_bytes(encoder.model.state_dict())
        size |= {f"{name}_parameters": count_parameters(getattr(encoder.model, name)) for name in ("image", "text")}
    return size
