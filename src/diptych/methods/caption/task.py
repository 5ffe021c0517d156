"""Rebuilding a text from a feature, as a task of the loop."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diptych.data.sampling.order import WeightedRows
from diptych.data.text.corpus import Corpus, joined
from diptych.distributed import current_world
from diptych.engine.parallel import Sharding
from diptych.engine.passes import Passes
from diptych.engine.randomness import generator
from diptych.engine.task import Losses, ParameterRule, Phase, Task
from diptych.methods.caption.config import CaptionOptions
from diptych.methods.caption.decoder import CaptionDecoder
from diptych.methods.caption.space import neighbours_of
from diptych.methods.caption.targets import Targets
from diptych.metrics.ranks import Indices
from diptych.models.runtime import Runtime

_NOT_IN_BERT = ("projector", "cross", "prompts", "languages")
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Chunk:
    features: Tensor  # [B,T,E]
    texts: tuple[Tensor, Tensor, Tensor]
    weight: float  # 0 if it is only there so that every process makes as many passes


@dataclass(frozen=True)
class CaptionBatch:
    chunks: list[Chunk]
    rows: int
    tokens: int  # of the whole batch


class CaptionTask(Task[CaptionBatch]):
    options: CaptionOptions
    order: WeightedRows

    def __init__(
        self,
        decoder: CaptionDecoder,
        sources: Sequence[Corpus],
        targets: Targets,
        embeddings: Tensor,
        options: CaptionOptions,
        runtime: Runtime,
    ) -> None:
        """`embeddings` [n,T,E] are the encoder's, of the joined sources' inputs."""
        assert options.batch_size is not None
        self.module = self.decoder = decoder.to(runtime.device)
        self.options = options
        self.runtime = runtime
        self.targets = targets
        self._world = current_world()
        corpus = joined(sources)
        sizes = [len(source.examples) for source in sources]
        self.order = WeightedRows(sizes, options.weight, options.batch_size * options.accumulate, options.seed)
        places = {key: place for place, key in enumerate(corpus.inputs)}
        self._inputs = np.array([places[example.key] for example in corpus.examples])
        space = decoder.space
        averaged = decoder.config.frames_as == "mean"
        self._features = torch.cat(
            [
                (space.of_images(block, averaged) if corpus.has_images else space.of_texts(block)).cpu().half()
                for block in embeddings.split(_ROWS_AT_ONCE)
            ]
        )
        count = 1 if options.dry_run else options.neighbours or 1
        self.neighbours = neighbours_of(embeddings[:, 0], count, runtime.device).numpy() if count > 1 else None
        self._is_source = np.array([language == options.source_lang for language in decoder.config.languages])
        decoder.set_dropout(options.dropout or 0.0)
        decoder.transformer.recompute = options.activation_checkpointing
        for name, parameter in decoder.named_parameters():
            parameter.requires_grad_(not (options.lock_projectors and "projector" in name))
        self.sharding = Sharding(decoder, runtime.device, options.strategy == "fsdp")

    def draw(self, step: int) -> tuple[Tensor, Indices]:
        """The whole batch's features [B,T,E], swapped and noised, and its targets."""
        options = self.options
        rows = self.order.rows_at(step)
        random = generator(options.seed, "captions", step)
        inputs = self._inputs[rows]
        weights = (self.targets.of_row[rows] >= 0).astype(np.float64)
        if (fraction := options.source_share) is not None:
            others = weights[:, ~self._is_source].sum(1, keepdims=True).clip(1)
            weights *= np.where(self._is_source, fraction, (1 - fraction) / others)
        weights = weights.cumsum(1)
        languages = (weights <= random.random((len(rows), 1)) * weights[:, -1:]).sum(1)
        if self.neighbours is not None:
            ranks = random.integers(self.neighbours.shape[1], size=len(rows))
            inputs = self.neighbours[inputs, ranks * (random.random(len(rows)) < options.swap_chance)]
        features = self._features[inputs].float()
        if options.noise:
            noise = torch.from_numpy(random.standard_normal(tuple(features.shape), np.float32))
            features += options.noise * features.shape[2] ** -0.5 * noise
        return F.normalize(features, dim=2), self.targets.of_row[rows, languages]

    def batch(self, step: int, phase: Phase) -> CaptionBatch:
        features, chosen = self.draw(step)
        most = -(-len(chosen) // self._world.size)
        rank_rows = np.arange(len(chosen))[self._world.part(len(chosen))]
        chunks = []
        for part in np.array_split(rank_rows, -(-most // (self.options.chunk_size or most))):
            rows = part if len(part) else np.zeros(1, np.int64)
            chunks.append(Chunk(features[rows], self.targets.padded(chosen[rows]), float(len(part) > 0)))
        return CaptionBatch(chunks, len(chosen), int((self.targets.lengths[chosen] + 1).sum()))

    def losses(self, batch: CaptionBatch, passes: Passes) -> Losses:
        earlier_losses, hits = torch.zeros(2, device=self.runtime.device)
        for chunk in batch.chunks:
            with self.runtime.autocast():
                losses, logits, true = self.decoder(chunk.features, *chunk.texts, self.options.label_smoothing)
            scale = chunk.weight * self._world.size / batch.tokens  # The loop averages over the processes.
            loss = scale * losses.sum()
            logits = logits.detach()
            hits = hits + scale * (logits.gather(1, true[:, None])[:, 0] >= logits.amax(1)).sum()
            if chunk is not batch.chunks[-1]:
                passes.backward(loss)
                earlier_losses = earlier_losses + loss.detach()
        return Losses({"caption": loss + earlier_losses}, batch.rows, {"batch_accuracy": 100 * hits})

    def shrink_chunks(self, batch: CaptionBatch, phase: Phase) -> int | None:
        size = len(batch.chunks[0].features) // 2
        self.options = self.options.replace(chunk_size=size or 1)
        return size or None

    def parameter_rule(self, name: str, parameter: nn.Parameter) -> ParameterRule:
        is_new = any(part in name for part in _NOT_IN_BERT)
        return ParameterRule((self.options.head_lr_factor or 1.0) if is_new else 1.0, parameter.ndim > 1)
