"""The caption, IMG-token, retrieval and generation losses, as a task of the loop."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from diptych.data.dataset import Dataset, union
from diptych.data.sampling.order import WeightedRows
from diptych.distributed import current_world
from diptych.engine.parallel import Sharding
from diptych.engine.passes import Passes
from diptych.engine.randomness import generator
from diptych.engine.task import Losses, ParameterRule, Phase, Task
from diptych.losses.contrastive import Matches, softmax_loss
from diptych.losses.gathering import gather_rows
from diptych.methods.ground.config import GroundOptions
from diptych.methods.ground.diagnostics import embedding_norms, retrieval_accuracies
from diptych.methods.ground.losses import generation_losses, label_sums
from diptych.methods.ground.network import GroundNetwork
from diptych.methods.ground.sequences import CAPTION, TEXT, Rows, Script
from diptych.methods.ground.targets import TargetEncoder
from diptych.metrics.ranks import Indices, numbered
from diptych.models.transformer import Transformer

# The images' embeddings are centred, so the bias alone must learn what all prefixes share.
_LR_FACTORS = {"prefix.bias": 10.0, "prefix.weight": 0.3}
_FITTED = ("img_rows", "picture_head", "query_head")
_FITTED_LR_FACTOR = 0.1  # At the full learning rate, the steps undo the fit.
_SUMS = 9  # of an example: four for each kind of label, and its generation loss


@dataclass(frozen=True)
class Chunk:
    rows: Rows
    embeddings: Tensor  # [examples,E]
    texts: list[str]
    kept: int  # 0 if it is only there so that every process makes as many passes


@dataclass(frozen=True)
class GroundBatch:
    chunks: list[Chunk]  # this process's
    images: Tensor  # [I,E] of the whole batch, and the extra negatives
    matches: Matches
    stores: bool  # whether its targets will be needed again


class GroundTask(Task[GroundBatch]):
    options: GroundOptions
    order: WeightedRows

    def __init__(
        self,
        network: GroundNetwork,
        script: Script,
        target: TargetEncoder | None,
        sources: Sequence[Dataset],
        embeddings: Tensor,
        options: GroundOptions,
    ) -> None:
        """`embeddings` [n,E] are the encoder's, of the joined sources' distinct images."""
        assert options.batch_size is not None
        self.runtime = script.lm.runtime
        self._world = current_world()
        self.module = self.network = network.to(self.runtime.device)
        self.script = script
        self.target = target
        self.options = options
        self._embeddings = embeddings
        sizes = [len(source.samples) for source in sources]
        samples = union(sources).samples
        self.order = WeightedRows(sizes, options.weight, options.batch_size * options.accumulate, options.seed)
        self._captions = [sample.caption for sample in samples]
        self._images = numbered(sample.image.key for sample in samples)
        self._texts = numbered(self._captions)
        self._true_pairs = np.unique(self._texts * len(embeddings) + self._images)
        config = network.config
        self._caption_weight = 0.0 if config.is_sighted else options.caption_weight
        self._join_chance = 0.0 if config.is_sighted else options.join_chance
        self._retrieves = config.retrieval is not None and options.retrieval_weight > 0
        # A mapper or a generation head needs the IMG tokens to change, and the retrieval heads must then follow.
        self._keeps_fit = options.fit_rows != 0 and config.mapper is None and config.generation is None
        self._generates = config.generation is not None and options.generation_weight > 0
        for module in network.modules():
            if isinstance(module, Transformer):
                module.set_dropout(options.dropout, 0.0, 0)
                module.recompute = options.activation_checkpointing
        self.sharding = Sharding(network, self.runtime.device, options.strategy == "fsdp")

    def batch(self, step: int, phase: Phase) -> GroundBatch:
        options = self.options
        rows = self.order.rows_at(step)
        random = generator(self.options.seed, "grounding", step)
        size = 2 if random.random() < self._join_chance else 1  # One draw serves both passes.
        groups = [rows[start : start + size] for start in range(0, len(rows), size)]
        rank_groups = groups[self._world.part(len(groups))]
        groups_per_chunk = max(1, (options.chunk_size or len(rows)) // size)
        chunks = [
            self._chunk(rank_groups[start : start + groups_per_chunk])
            for start in range(0, len(rank_groups), groups_per_chunk)
        ]
        negatives = random.choice(
            len(self._embeddings), min(options.extra_negatives, len(self._embeddings)), replace=False
        )
        images = np.union1d(self._images[rows], negatives)
        is_repeated = self.order.samples_in((options.steps or 0) - step) > self.order.rows
        return GroundBatch(
            chunks or [self._chunk([rows[:1]], is_kept=False)],
            self._embeddings[images],
            self._matches(rows, images),
            is_repeated and not options.dry_run,
        )

    def losses(self, batch: GroundBatch, passes: Passes) -> Losses:
        options = self.options
        network = self.network
        outputs = gather_rows(passes.in_chunks(lambda chunk: self._outputs(chunk, batch.stores), batch.chunks))
        # Every process has the whole batch's terms, and the loop averages over the processes.
        labels = outputs[:, : _SUMS - 1].sum(0).view(2, 4)
        terms = {}
        diagnostics = embedding_norms(network, batch.images)
        if self._caption_weight:
            terms["caption"] = self._caption_weight * labels[CAPTION, 0] / labels[CAPTION, 2]
            diagnostics["token_accuracy"] = 100 * labels[CAPTION, 1] / labels[CAPTION, 2]
            diagnostics["token_top5"] = 100 * labels[CAPTION, 3] / labels[CAPTION, 2]
        img_token_weight = 0.0
        if self._retrieves:
            img_token_weight += options.retrieval_weight
        if self._generates:
            img_token_weight += options.generation_weight
        if img_token_weight and not network.config.is_sighted:
            terms["img_token"] = img_token_weight / 2 * labels[TEXT, 0] / labels[TEXT, 2].clamp(min=1)
        if self._retrieves:
            images = network.image_embeddings(batch.images)
            contrast = softmax_loss(images, outputs[:, _SUMS:], network.log_scale.exp(), batch.matches)
            terms["retrieval"] = options.retrieval_weight * contrast.loss
            diagnostics["batch_accuracy"] = 100 * contrast.accuracy
            diagnostics |= retrieval_accuracies(images, outputs[:, _SUMS:], batch.matches)
        if self._generates:
            terms["generation"] = options.generation_weight * outputs[:, _SUMS - 1].mean()
        return Losses(terms, len(outputs), diagnostics)

    def shrink_chunks(self, batch: GroundBatch, phase: Phase) -> int | None:
        size = min(len(batch.chunks[0].texts), self.options.chunk_size or len(batch.chunks[0].texts)) // 2
        self.options = self.options.replace(chunk_size=size or 1)
        return size or None

    def parameter_rule(self, name: str, parameter: torch.nn.Parameter) -> ParameterRule:
        lr_factor = _FITTED_LR_FACTOR if self._keeps_fit and name.startswith(_FITTED) else _LR_FACTORS.get(name, 1.0)
        return ParameterRule(lr_factor, decays=parameter.ndim > 1 and not name.startswith("img_rows"))

    def after_update(self) -> None:
        self.network.renormalise()

    def _chunk(self, groups: Sequence[Indices], is_kept: bool = True) -> Chunk:
        script = self.script
        rows = Rows()
        members = np.concatenate(groups)
        texts = [self._captions[row] for row in members]
        most = script.config.max_tokens
        plain = script.training_texts(texts)
        captions = script.texts(texts, follow_prompt=True) if script.prompt else plain
        first = 0
        for group in groups:
            numbers = range(first, first + len(group))
            first += len(group)
            if self._caption_weight:
                script.add_captions(rows, {number: captions[number][:most] for number in numbers})
            if self._retrieves or self._generates:
                script.add_texts(rows, {number: plain[number][:most] for number in numbers})
        return Chunk(rows, self._embeddings[self._images[members]], texts, len(members) if is_kept else 0)

    def _matches(self, rows: Indices, images: Indices) -> Matches:
        """A joined text's query depends on its neighbour, so each row is a text of its own."""
        bounds = self._true_pairs.searchsorted((self._texts[rows, None] + np.arange(2)) * len(self._embeddings))
        known = []
        for place, (start, stop) in enumerate(bounds):
            true = np.flatnonzero(np.isin(images, self._true_pairs[start:stop] % len(self._embeddings)))
            known.append(np.stack([true, np.full_like(true, place)], axis=1))
        pairs = np.stack([images.searchsorted(self._images[rows]), np.arange(len(rows))], axis=1)
        return Matches(torch.from_numpy(pairs), torch.from_numpy(np.concatenate(known)))

    def _outputs(self, chunk: Chunk, stores: bool) -> Tensor:
        """[examples, sums + width]: each one's sums, and then its query."""
        network = self.network
        script = self.script
        count = len(chunk.texts)
        hidden = script.read(chunk.rows, network.inputs(chunk.embeddings))
        sums = label_sums(script.lm, network.table("outputs"), chunk.rows, hidden, count)
        parts = [sums.flatten(1), sums.new_zeros(count, 1)]
        states = script.states(chunk.rows, hidden, range(network.config.tokens_read)) if chunk.rows.blocks else hidden
        if self._generates and self.target is not None:
            targets = self.target.of(chunk.texts, stores)[:, : len(network.usual_target)]
            with self.runtime.autocast():
                parts[1] = generation_losses(network.conditions(states), targets)[:, None]
        if self._retrieves:
            with self.runtime.autocast():
                parts.append(network.queries(states))
        return torch.cat(parts, dim=1)[: chunk.kept]
