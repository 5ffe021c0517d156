"""Copying a step's inputs to the device."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A plain copy to a GPU waits for all the work that is queued there. One from pinned memory joins the queue."""
    if tensor.dtype == torch.float64 and device.type != "cpu":
        tensor = tensor.float()  # numpy's default, which an Apple GPU refuses
    if not tensor.is_cpu or device.type in ("cpu", "mps"):
        return tensor.to(device)
    if device.type == "cuda" and not tensor.is_pinned():
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True)


def to_device_like(tensor: Tensor, other: Tensor) -> Tensor:
    """With the device and the type of `other`."""
    return to_device(tensor, other.device).to(other.dtype)
