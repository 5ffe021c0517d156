"""Random draws that depend on the seed and a position alone, so that no generator's state is stored."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def generator(seed: int, purpose: str, *position: int) -> np.random.Generator:
    return np.random.default_rng([seed, int.from_bytes(purpose.encode(), "big"), *position])


@contextmanager
def seeded(device: torch.device, seed: int, purpose: str, *position: int) -> Iterator[None]:
    """Seed torch for a block, and give the caller's generators back afterwards."""
    number = int(generator(seed, purpose, *position).integers(2**63))
    accelerator = None if device.type == "cpu" else torch.get_device_module(device)
    cpu_state = torch.get_rng_state()
    device_state = accelerator and accelerator.get_rng_state()
    torch.default_generator.manual_seed(number)
    if accelerator is not None:
        accelerator.manual_seed(number)
    try:
        yield
    finally:
        torch.set_rng_state(cpu_state)
        if accelerator is not None:
            accelerator.set_rng_state(device_state)
