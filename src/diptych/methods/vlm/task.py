"""The loss of a reply's tokens, as a task of the loop."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diptych.data.dataset import Dataset, Sample
from diptych.distributed import current_world
from diptych.engine.parallel import Sharding
from diptych.engine.passes import Passes
from diptych.engine.task import Losses, ParameterRule, Phase, Task
from diptych.methods.vlm.config import VlmOptions
from diptych.methods.vlm.data import reply_of
from diptych.methods.vlm.order import BundledRows
from diptych.methods.vlm.prompts import turns_of
from diptych.models.transfer import to_device
from diptych.shared.vlm.adapter import blocks_of
from diptych.shared.vlm.inference import VlmInference
from diptych.shared.vlm.plain_runner import PlainRunner
from diptych.shared.vlm.template import Prompt

_CONNECTOR_LR_FACTOR = 0.05  # Its weights are whole matrices, beside LoRA's thin ones.


@dataclass(frozen=True)
class VlmBatch:
    prompts: list[Prompt]  # this process's
    spare: Prompt  # to read where it has fewer chunks than another
    rows: int  # of the whole batch
    labels: int


class VlmTask(Task[VlmBatch]):
    options: VlmOptions
    order: BundledRows

    def __init__(self, model: VlmInference, sources: Sequence[Dataset], options: VlmOptions) -> None:
        assert options.batch_size is not None
        self.model = model
        self.module = model.backbone.model
        self.runtime = model.runtime
        self.options = options
        self.order = BundledRows(sources, options.weight, options.batch_size * options.accumulate, options.seed)
        if options.activation_checkpointing:
            model.backbone.model.gradient_checkpointing_enable({"use_reentrant": False})
        decoder = model.backbone.decoder
        self.sharding = Sharding(
            self.module,
            self.runtime.device,
            options.strategy == "fsdp",
            lambda module: blocks_of(module) if module is decoder else (),
        )

    def batch(self, step: int, phase: Phase) -> VlmBatch:
        bundles = [list(map(self.prompt_of, bundle)) for bundle in self.order.bundles_at(step)]
        every = [prompt for bundle in bundles for prompt in bundle]
        own = [prompt for bundle in bundles[current_world().part(len(bundles))] for prompt in bundle]
        return VlmBatch(own, every[0], len(every), sum(len(prompt.reply) for prompt in every))

    def prompt_of(self, row: Sample) -> Prompt:
        model = self.model
        return model.with_reply(model.template.prompt(turns_of(model, row)), reply_of(row))

    def losses(self, batch: VlmBatch, passes: Passes) -> Losses:
        world = current_world()
        # A frozen vision tower gives what the cache holds, without dropout.
        self.module.train(self.options.train == "all")
        self.model.backbone.decoder.train()
        size = self.options.chunk_size or batch.rows
        if self.sharding.is_active and isinstance(self.model.runner, PlainRunner):
            size = 1  # It makes a pass for each row.
        chunks = [batch.prompts[start : start + size] for start in range(0, len(batch.prompts), size)]
        # Processes exchange weights and gradients during their passes, so each must make as many.
        idle = max(world.gather(len(chunks))) - len(chunks)
        weighted = [([batch.spare], 0.0)] * idle + [(chunk, world.size / batch.labels) for chunk in chunks]
        earlier = torch.zeros(2, device=self.runtime.device)
        for chunk, weight in weighted[:-1]:
            sums = weight * self._sums(chunk)
            passes.backward(sums[0])
            earlier += sums.detach()
        last, weight = weighted[-1]
        loss, hits = earlier + weight * self._sums(last)
        return Losses({"tokens": loss}, batch.rows, {"token_accuracy": 100 * hits})

    def shrink_chunks(self, batch: VlmBatch, phase: Phase) -> int | None:
        size = min(len(batch.prompts), self.options.chunk_size or batch.rows) // 2
        self.options = self.options.replace(chunk_size=size or 1)
        return size or None

    def parameter_rule(self, name: str, parameter: nn.Parameter) -> ParameterRule:
        is_connector = self.options.train != "all" and name.startswith(f"{self.model.backbone.connector_name}.")
        return ParameterRule(_CONNECTOR_LR_FACTOR if is_connector else 1.0, decays=parameter.ndim > 1)

    def _sums(self, prompts: Sequence[Prompt]) -> Tensor:
        """Of the labels' losses, and of their hits."""
        logits = self.model.runner.reply_logits(prompts)
        targets = to_device(torch.tensor([token for prompt in prompts for token in prompt.reply]), logits.device)
        hits = (logits.detach().argmax(1) == targets).sum()
        return torch.stack([F.cross_entropy(logits, targets, reduction="sum"), hits.float()])
