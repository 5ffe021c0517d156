"""A frozen causal language model, run by Transformers. Shapes: N tokens, B sequences, width D, vocabulary V.

Families differ in what they make of masks and caches. So each fast way of running one is first tried on a few
tokens, and used only if it gives what the plain way gives.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

from diptych.methods.ground.packing import Stage, packed, visible
from diptych.methods.ground.tokenizer import Words
from diptych.metrics.ranks import Indices
from diptych.models.copies import files_fingerprint
from diptych.models.layout import Layout
from diptych.models.runtime import Runtime
from diptych.models.transfer import to_device

_UNLIMITED = 1 << 20
_PROBE_LENGTHS = np.array([7, 3, 5])
_PROBE_FROZEN = np.array([4, 0, 2])


class LanguageModel:
    def __init__(self, model: Any, folder: Path, runtime: Runtime) -> None:
        """A ValueError gives the reason if it cannot be used."""
        self.model = model
        self.folder = folder
        self.runtime = runtime
        self.dtype = runtime.dtype
        self.device = runtime.device
        self._is_16_bit_cpu = self.device.type == "cpu" and self.dtype != torch.float32
        self._token_embeddings = model.get_input_embeddings()
        self._head = model.get_output_embeddings()
        self.size, self.width = self._head.weight.shape
        self.words = Words(folder, min(self.size, len(self._token_embeddings.weight)))
        self._examine(model.config.get_text_config())

    @cached_property
    def fingerprint(self) -> str:
        return files_fingerprint(self.folder)

    def rows(self) -> tuple[Tensor, Tensor]:
        """The frozen input and output token embeddings."""
        return self._token_embeddings.weight, self._head.weight

    def embed(self, ids: Tensor) -> Tensor:
        return self._token_embeddings(to_device(ids, self.device))

    def logits(self, hidden: Tensor, more_rows: Tensor) -> Tensor:
        """[n,D] -> [n,V+k] in fp32, with the logits of k trained rows last."""
        more = F.linear(hidden.float(), more_rows)
        return self.as_logits(torch.cat([self._head(hidden.to(self.dtype)).float(), more], dim=1))

    def as_logits(self, logits: Tensor) -> Tensor:
        """Applies the model's scale and soft cap to products of hidden states and output embeddings."""
        logits = logits if self._logit_scale == 1 else logits * self._logit_scale
        return logits if self._cap is None else self._cap * (logits / self._cap).tanh()

    def read(self, inputs: Tensor, lengths: Indices, frozen: Indices | None = None) -> Tensor:
        """[N,D] -> [N,D], for sequences laid end to end. The first `frozen` inputs of each need no gradient."""
        inputs = inputs.to(self.dtype)
        if self.packs:
            if frozen is None or not inputs.requires_grad:
                frozen = np.zeros_like(lengths)
            # In 16 bits, a CPU compiles a kernel for each shape.
            multiple = 16 if self._is_16_bit_cpu else 1
            stages = packed(lengths, frozen, multiple)
            if sum(stage.width for stage in stages) <= self._window:
                return self._read_packed(inputs, stages)
        return self._read_padded(inputs, lengths)

    def run(self, inputs: Tensor, cache: Any = None, **more: Tensor) -> Tensor:
        """[B,L,D] -> [B,L,D]"""
        return self._outputs(inputs, cache, **more).last_hidden_state

    def _outputs(self, inputs: Tensor, cache: Any, **more: Any) -> Any:
        cached = {} if cache is None else {self._cache_name: cache}
        return self.model.base_model(inputs_embeds=inputs, use_cache=bool(cached), **cached, **more)

    def _read_padded(self, inputs: Tensor, lengths: Indices) -> Tensor:
        layout = Layout.of_lengths(torch.from_numpy(lengths), self.device)
        return layout.unpad(self.run(layout.pad(inputs)))  # Padding comes last, so no real token sees it.

    def _read_packed(self, inputs: Tensor, stages: list[Stage]) -> Tensor:
        cache = new_cache() if len(stages) > 1 else None
        parts = []
        places = []
        for number, stage in enumerate(stages, start=1):
            mask = torch.where(to_device(visible(stages[:number]), self.device), 0.0, torch.finfo(self.dtype).min)
            learns = torch.is_grad_enabled() and number == len(stages)
            with torch.set_grad_enabled(learns), _plain_attention() if self._is_16_bit_cpu else nullcontext():
                stage_inputs = F.embedding(to_device(stage.places, self.device), inputs)
                hidden = self.run(
                    stage_inputs,
                    cache,
                    attention_mask=mask.to(self.dtype),
                    position_ids=to_device(stage.positions, self.device),
                )
            parts.append(hidden.flatten(0, 1))
            places.append(stage.places.where(stage.owners >= 0, len(inputs)).flatten())
        return torch.cat(parts).index_select(0, to_device(torch.cat(places).argsort()[: len(inputs)], self.device))

    @torch.no_grad()
    def _examine(self, config: Any) -> None:
        def limit(*names: str) -> int:
            return min((value for name in names if (value := getattr(config, name, None))), default=_UNLIMITED)

        self.positions = limit("max_position_embeddings", "max_seq_len")
        self._window = min(self.positions, limit("sliding_window", "window_size", "attention_chunk_size"))
        parameters = inspect.signature(self.model.base_model.forward).parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"  # Transformers is renaming it.
        self.is_tied = self._head.weight is self._token_embeddings.weight
        ids = torch.arange(int(_PROBE_LENGTHS.sum()), device=self.device) * 7 % self.words.size
        inputs = self.embed(ids)
        first = int(_PROBE_LENGTHS[0])
        # Gemma scales its token embeddings.
        self.input_scale = float(inputs.float().norm() / self._token_embeddings.weight[ids].float().norm())
        plain = self._read_padded(inputs, _PROBE_LENGTHS)
        if not self._agree(lambda: self.run(inputs[None, :2])[0], plain[:2]):
            raise ValueError("its tokens see those that follow them")
        true_logits = self.model(ids[None, :first]).logits[0].float()
        self._cap = getattr(config, "final_logit_softcapping", None)
        self._logit_scale = getattr(config, "logit_scale", None) or 1 / (getattr(config, "logits_scaling", None) or 1)
        if not self._agree(lambda: self.logits(plain[:first], inputs[:0].float()), true_logits):
            raise ValueError("its logits are no linear function of its last hidden states")
        self.packs = self._agree(lambda: self._read_packed(inputs, packed(_PROBE_LENGTHS, _PROBE_FROZEN, 1)), plain)

        def stepped() -> Tensor:
            rows = inputs.split(_PROBE_LENGTHS.tolist())
            reading = Reading(self, [row[:-1] for row in rows])
            reading.select(torch.tensor([2, 1, 0], device=self.device))
            reading.extend(torch.stack([row[-1] for row in reversed(rows)]))
            return reading.hidden.flip(0)

        self.caches = True
        self.caches = self._agree(stepped, plain[_PROBE_LENGTHS.cumsum() - 1])

    def _agree(self, compute: Callable[[], Tensor], expected: Tensor) -> bool:
        try:
            error = (compute().float() - expected.float()).norm() / expected.float().norm()
        except Exception:  # A family that takes no such mask or cache may fail in any way.
            return False
        return bool(error < (1e-3 if self.dtype == torch.float32 else 0.06))


class Reading:
    """Sequences that grow by a token at a time. `hidden` [B,D] is the state at each one's last."""

    def __init__(self, lm: LanguageModel, rows: Sequence[Tensor]) -> None:
        self._lm = lm
        self._rows = [row.to(lm.dtype) for row in rows]
        if not lm.caches:
            self._read_all()
            return
        self._cache = new_cache()
        self._real = pad_sequence([row.new_ones(len(row), dtype=torch.long) for row in rows], True, padding_side="left")
        self._read(pad_sequence(self._rows, True, padding_side="left"))

    def extend(self, inputs: Tensor) -> None:
        """[B,D]"""
        inputs = inputs.to(self._lm.dtype)[:, None]
        if self._lm.caches:
            self._real = F.pad(self._real, (0, 1), value=1)
            self._read(inputs)
        else:
            self._rows = [torch.cat(pair) for pair in zip(self._rows, inputs, strict=True)]
            self._read_all()

    def select(self, rows: Tensor) -> None:
        """Keep only these sequences, which may repeat."""
        self.hidden: Tensor = self.hidden[rows]
        if self._lm.caches:
            self._real = self._real[rows]
            self._cache.reorder_cache(rows)
        else:
            self._rows = [self._rows[row] for row in rows.tolist()]

    def _read(self, inputs: Tensor) -> None:
        positions = (self._real.cumsum(1) - 1).clamp(min=0)[:, -inputs.shape[1] :]
        self.hidden = self._lm.run(inputs, self._cache, attention_mask=self._real, position_ids=positions)[:, -1]

    def _read_all(self) -> None:
        lengths = np.array(list(map(len, self._rows)))
        self.hidden = self._lm.read(torch.cat(self._rows), lengths)[lengths.cumsum() - 1]


@contextmanager
def _plain_attention() -> Iterator[None]:
    """In 16 bits, the CPU's fused kernel is several times slower than plain products. The switch acts on CPUs too."""
    was_allowed = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(was_allowed)


def new_cache() -> Any:
    from transformers import DynamicCache

    return DynamicCache()
