"""The checks: each trial on a device, beside the same on the CPU in fp32."""

import math
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diptych import console
from diptych.commands.checkup.trials import Trace, prepare_trials, trace_of
from diptych.commands.loading import load
from diptych.errors import first_line
from diptych.models import varlen
from diptych.models.encoder import Encoder
from diptych.models.runtime import Runtime

_WHOLE_BATCH = 1000
_LEAST_INT8_COSINE = 0.99
_CHUNK = 5
# Relative errors. A GPU trains fp32 with TF32, and AdamW magnifies the rounding of a gradient near zero.
_IN_FP32 = {"loss": 0.005, "gradients": 0.05, "update": 0.2}
_IN_16_BITS = {"loss": 0.05, "gradients": 0.4, "update": 0.6}
# In torch's messages for a machine that has no C++ compiler, or no Triton for its GPU.
_LACKING_TOOLS = ("InvalidCxxCompiler", "Compiler: cl is not found", "working triton", "too old to be supported")


class NotOfferedError(Exception):
    """Training does without this on such a machine."""


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[], tuple[bool, str]]

    def result(self) -> dict[str, Any]:
        """`ok` is None if the machine does not offer it."""
        try:
            is_ok, detail = self.run()
        except NotOfferedError as error:
            return {"name": self.name, "ok": None, "detail": str(error)}
        except Exception as error:  # Whatever breaks is what the doctor is to find.
            is_ok = False
            detail = f"{type(error).__name__}: {first_line(error)} ({_place_of(error)})"
        return {"name": self.name, "ok": is_ok, "detail": detail}


class Checks:
    def __init__(self, folder: Path, runtime: Runtime, compiles: bool) -> None:
        self._folder = folder
        self._runtime = runtime
        self._compiles = compiles
        self._trials = prepare_trials(folder)
        self._runs = 0
        self._reference = cache(self._on_cpu)

    def __iter__(self) -> Iterator[Check]:
        precision = self._runtime.precision
        for number, (method, trial) in enumerate(self._trials):
            precisions = dict.fromkeys(("fp32", precision)) if trial.is_comparable else [precision]
            for trial_precision in precisions:
                yield Check(
                    f"{method}, {trial.variant}, {trial_precision}", partial(self._compared, number, trial_precision)
                )
        if precision == "fp32":
            yield Check("mixed precision", partial(_not_offered, "This device trains in fp32. See --precision."))
        yield Check("int8", self._int8)
        yield Check("variable-length attention", self._varlen)
        yield Check(f"compilation, {precision}", self._compiled)

    def _on_cpu(self, number: int) -> Trace:
        return self._trace(number, device="cpu", precision="fp32", chunk_size=_WHOLE_BATCH)

    def _trace(self, number: int, **options: Any) -> Trace:
        self._runs += 1
        return trace_of(*self._trials[number], self._folder / f"run-{self._runs}", **options)

    def _compared(self, number: int, precision: str, **options: Any) -> tuple[bool, str]:
        """The device works in chunks, so that even a CPU takes another way than its reference."""
        trial = self._trials[number][1]
        device = self._runtime.device.type
        reference = self._reference(number) if trial.is_comparable else None
        trace = self._trace(number, device=device, precision=precision, chunk_size=_CHUNK, **options)
        if not trace.losses:  # The method takes no steps.
            return True, "runs"
        if reference is None:
            has_finite_losses = all(map(math.isfinite, trace.losses))
            is_finite = has_finite_losses and all(gradient.isfinite().all() for gradient in trace.gradients)
            return is_finite, "runs, with finite gradients" if is_finite else "a loss or a gradient is not finite"
        errors = _errors(trace, reference)
        limits = _IN_FP32 if precision == "fp32" else _IN_16_BITS
        over = [f"; {name} may be off by {limit:g}" for name, limit in limits.items() if not errors[name] <= limit]
        measured = ", ".join(f"{name} {error:.0e}" for name, error in errors.items())
        return not over, f"off by: {measured}" + "".join(over)

    def _int8(self) -> tuple[bool, str]:
        if not self._runtime.offers_int8:
            raise NotOfferedError("It takes an x86 CPU with AVX2. Frozen layers compute in floats instead.")
        images = sorted(self._folder.glob("*.jpg"))
        exact, rounded = (
            load(self._folder / "encoder", device="cpu", precision=precision) for precision in ("fp32", "int8")
        )
        assert isinstance(exact, Encoder) and isinstance(rounded, Encoder)
        cosine = float((exact.embed_images(images) * rounded.embed_images(images)).sum(1).min())
        return cosine >= _LEAST_INT8_COSINE, f"lowest cosine {cosine:.4f}"

    def _varlen(self) -> tuple[bool, str]:
        device = self._runtime.device
        if varlen.is_offered(device):
            return True, "equals padded attention, in values and gradients"
        if device.type == "cuda" and sys.platform == "linux" and torch.cuda.get_device_capability() >= (8, 0):
            return False, "is missing or wrong in this build of torch, so training pads instead"
        raise NotOfferedError("It takes CUDA from Ampere on. Attention is padded instead.")

    def _compiled(self) -> tuple[bool, str]:
        if not self._compiles or self._runtime.device.type == "mps":
            raise NotOfferedError("Runs on MPS do not compile." if self._compiles else "Left out by --no-compile.")
        with console.collected() as warnings:
            outcome = self._compared(0, self._runtime.precision, compile=True)
        failure = next((warning for warning in warnings if "torch.compile failed" in warning), None)
        if failure is None:
            return outcome
        if any(sign in failure for sign in _LACKING_TOOLS):
            raise NotOfferedError(failure)
        return False, failure


def _errors(trace: Trace, reference: Trace) -> dict[str, float]:
    """Relative errors: the largest over the steps for loss and gradients, and that of the total weight update."""
    losses = zip(torch.tensor(trace.losses), torch.tensor(reference.losses), strict=True)
    update = trace.weights[-1] - trace.weights[0]
    expected = reference.weights[-1] - reference.weights[0]
    return {
        "loss": torch.stack([_error(*pair) for pair in losses]).max().item(),
        "gradients": torch.stack(list(map(_error, trace.gradients, reference.gradients))).max().item(),
        "update": _error(update, expected).item(),
    }


def _error(actual: Tensor, expected: Tensor) -> Tensor:
    return (actual - expected).norm() / expected.norm()


def _not_offered(reason: str) -> tuple[bool, str]:
    raise NotOfferedError(reason)


def _place_of(error: Exception) -> str:
    """The last line of our own code, without the user's folders."""
    package = Path(__file__).parents[2]
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if package in Path(frame.filename).parents]
    return f"{Path(frames[-1].filename).relative_to(package).as_posix()}:{frames[-1].lineno}"
