"""The devices that this torch can compute on, and why it cannot use a GPU that the machine has."""

import os
import re
import subprocess
from functools import cache

import torch

from diptych import console

_ARCHITECTURE = re.compile(r"(sm|compute)_(\d+)(\d)([af]?)")
_TURING = (7, 5)  # the oldest that builds for CUDA 13 have kernels for
_WHERE = 'from the index that PyTorch\'s "Get Started" page gives for it'


def usable_devices() -> list[str]:
    """The fastest first."""
    has_cuda = torch.cuda.is_available() and _has_kernels()
    present = {"cuda": has_cuda, "mps": torch.backends.mps.is_available(), "cpu": True}
    return [kind for kind, is_present in present.items() if is_present]


def cuda_obstacle() -> str | None:
    """Why torch cannot use the GPU, and what to install. None if the GPU works, or if there is none."""
    build = f"torch {torch.__version__}"
    if torch.cuda.is_available():
        if _has_kernels():
            return None
        capability = torch.cuda.get_device_capability()
        is_old = capability < _TURING
        wanted = "torch 2.14 or older for CUDA 12.6 (cu126)" if is_old else "the newest torch for the newest CUDA"
        return (
            f"{build} has no kernels for the {torch.cuda.get_device_name()}, of compute capability "
            f"{capability[0]}.{capability[1]}. Install {wanted}, {_WHERE}."
        )
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or (card := _nvidia_card()) is None:
        return None
    name, driver = card
    if torch.version.cuda is None:
        return f"{build} is built without CUDA, and cannot use the {name}. Install a build for CUDA, {_WHERE}."
    return (
        f"{build} is built for CUDA {torch.version.cuda}, and cannot use the {name} with its driver, {driver}. "
        f"Update the driver, or install a build for an older CUDA such as 12.6 (cu126), {_WHERE}."
    )


@cache
def warn_of_idle_gpu() -> None:
    if obstacle := cuda_obstacle():
        console.warn(f"This runs on the CPU. {obstacle} With --device cpu, this warning goes.")


def _has_kernels() -> bool:
    built = [match for name in torch.cuda.get_arch_list() if (match := _ARCHITECTURE.fullmatch(name))]
    # An AMD build names its architectures otherwise.
    return not built or any(_runs_on(architecture, torch.cuda.get_device_capability()) for architecture in built)


def _runs_on(architecture: re.Match[str], capability: tuple[int, int]) -> bool:
    """Machine code runs within its generation. PTX, named `compute`, is compiled for any later one."""
    kind, major, minor, suffix = architecture.groups()
    if suffix == "a":
        return capability == (int(major), int(minor))
    return capability >= (int(major), int(minor)) and (kind == "compute" or capability[0] == int(major))


def _nvidia_card() -> tuple[str, str] | None:
    """Its name and its driver's version, from the tool that comes with every driver."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listed = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    name, _, driver = listed.partition("\n")[0].rpartition(",")
    return (name.strip(), driver.strip()) if name else None
