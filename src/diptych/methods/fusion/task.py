"""Any of the fusion objectives, as a task of the loop."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from diptych.distributed import current_world
from diptych.engine.parallel import Sharding
from diptych.engine.passes import Passes
from diptych.engine.task import Losses, ParameterRule, Phase, Schedule, Task
from diptych.methods.fusion.adversarial import adversarial_loss
from diptych.methods.fusion.batches import Batch, Batcher, compute_losses
from diptych.methods.fusion.config import FusionOptions
from diptych.methods.fusion.losses import Chunk, HeadLoss
from diptych.methods.fusion.negatives import Negatives, Pools
from diptych.methods.fusion.network import FusionNetwork, Shifts
from diptych.methods.fusion.predicting import match_logits, pair_scores
from diptych.methods.fusion.streams import Mixture
from diptych.metrics.ranks import Embeddings, Indices
from diptych.models.runtime import Runtime

Step = Callable[[], Batch]  # A batch whose negatives depend on the weights is made only when its turn comes.


class FusionTask(Task[Step]):
    order: Mixture

    def __init__(
        self,
        network: FusionNetwork,
        batcher: Batcher,
        sizes: Sequence[int],
        runtime: Runtime,
        pools: Pools | None,
        stages: Path,
    ) -> None:
        """`sizes` are those of the sources that the batcher's rows are joined from."""
        self.module = self.network = network.to(runtime.device)
        self.runtime = runtime
        self.batcher = batcher
        self._world = current_world()
        options = batcher.options
        self.order = Mixture(batcher.dataset, sizes, options)
        if options.hard_negatives == "mined":
            options = options.with_defaults(mine_every=self.order.steps_per_epoch)
            self.options = options
        self.negatives = Negatives(batcher.dataset, options, pools, stages) if options.task == "match" else None
        self._mines = True
        network.set_dropout(options.dropout)
        network.transformer.recompute = options.activation_checkpointing
        network.words.requires_grad_(not options.lock_words)
        self.sharding = Sharding(network, runtime.device, options.strategy == "fsdp")

    @property
    def options(self) -> FusionOptions:
        return self.batcher.options

    @options.setter
    def options(self, options: FusionOptions) -> None:
        self.batcher = replace(self.batcher, options=options)

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Steps that are only timed take random negatives in place of mined ones."""
        self._mines = False
        yield
        self._mines = True

    def batch(self, step: int, phase: Phase) -> Step:
        if self.options.hard_negatives in ("mined", "online"):
            return partial(self._with_the_model, step)
        batch = self._made(step)
        return lambda: batch

    def losses(self, batch: Step, passes: Passes) -> Losses:
        made = batch()
        picks, matched = map(sum, zip(*self._world.gather(made.own_counts()), strict=True))
        done, hits = torch.zeros(2, device=self.runtime.device)
        for chunk in made.chunks:
            pick_weight = chunk.weight * self._world.size / max(picks, 1)  # The loop averages over the processes.
            run = partial(self._head_losses, made.objective, chunk, matched / made.rows)
            if self.options.adversarial:
                loss, scored = adversarial_loss(
                    run, self.network, chunk.packed, pick_weight, self.options, passes.backward
                )
            else:
                scored = run((None, None))
                loss = pick_weight * torch.stack([part.losses.sum() for part in scored]).sum()
            hits = hits + pick_weight * sum(part.hits.detach().sum() for part in scored)
            if chunk is not made.chunks[-1]:
                passes.backward(loss)
                done = done + loss.detach()
        return Losses({made.objective: loss + done}, made.rows, {"batch_accuracy": 100 * hits})

    def shrink_chunks(self, batch: Step, phase: Phase) -> int | None:
        size = len(batch().chunks[0].drafts) // 2
        self.options = self.options.replace(chunk_size=size or 1)
        return size or None

    def parameter_rule(self, name: str, parameter: nn.Parameter) -> ParameterRule:
        options = self.options
        decays = parameter.ndim > 1
        if name in self.network.config.new_weights or (options.head_lr_for == "all" and name.startswith("heads.")):
            return ParameterRule(options.head_lr_factor or 1.0, decays)
        return ParameterRule(
            1.0, decays, schedule=Schedule(options.pretrained_schedule, options.pretrained_warmup_steps)
        )

    def _head_losses(self, objective: str, chunk: Chunk, matched_fraction: float, shifts: Shifts) -> list[HeadLoss]:
        with self.runtime.autocast():
            return compute_losses(self.network, objective, chunk, matched_fraction, shifts)

    def _made(self, step: int) -> Batch:
        finish = partial(self.negatives.add_to, score=self._scores) if self.negatives else None
        return self.batcher.batch(*self.order.at(step), step, self._world, finish)

    def _with_the_model(self, step: int) -> Batch:
        assert self.negatives is not None
        if self.options.hard_negatives == "mined" and not (self._mines and self.negatives.is_due(step)):
            return self._made(step)
        with self.sharding.whole():
            if self.negatives.is_due(step):
                self.negatives.mine(step, partial(pair_scores, self.network, self.runtime, self.batcher.dataset))
            return self._made(step)

    def _scores(self, texts: Indices, images: Indices) -> Embeddings:
        return match_logits(self.network, self.runtime, self.batcher.dataset, texts, images).numpy()
