"""Running the network over many sequences, without gradients."""

from collections.abc import Callable
from collections.abc import Sequence as Several

import numpy as np
import torch
from torch import Tensor

from diptych import console
from diptych.data.questions.region_stores import Floats
from diptych.data.sampling.order import within
from diptych.distributed import current_world
from diptych.losses.gathering import gather_rows
from diptych.methods.fusion.dataset import FusionDataset
from diptych.methods.fusion.network import FusionNetwork
from diptych.methods.fusion.sequences import Sequence, pack
from diptych.methods.fusion.shape import Head
from diptych.metrics.ranks import Indices
from diptych.models.runtime import Runtime

_TOKENS_AT_ONCE = {"cpu": 2048, "mps": 12_000, "cuda": 50_000}
_ROWS_AT_ONCE = 512  # whose regions are in memory together


@torch.no_grad()
def head_outputs(network: FusionNetwork, runtime: Runtime, head: Head, sequences: Several[Sequence]) -> Tensor:
    """[sequences, outputs] on the CPU, without dropout."""
    was_training = network.training
    outputs = []
    network.eval()
    for batch in within(sequences, _TOKENS_AT_ONCE[runtime.device.type]):
        with runtime.autocast():
            packed = pack(batch)
            outputs.append(network.head(head, network(packed, pooled_only=True), packed).cpu())
    network.train(was_training)
    return torch.cat(outputs)


def divided(count: int, width: int, unit: str, compute: Callable[[range], Tensor]) -> Floats:
    """[count,width], block by block. Each process computes a part."""
    local_rows = range(count)[current_world().part(count)]
    blocks = [torch.zeros(0, width)]
    with console.progress("Scoring", len(local_rows), unit) as meter:
        for start in range(0, len(local_rows), _ROWS_AT_ONCE):
            blocks.append(compute(local_rows[start : start + _ROWS_AT_ONCE]).float())
            meter.advance(len(blocks[-1]))
    return gather_rows(torch.cat(blocks)).numpy()


def match_logits(
    network: FusionNetwork, runtime: Runtime, dataset: FusionDataset, texts: Indices, images: Indices
) -> Tensor:
    """[n] for the texts and images of these rows, by the rank head or else by that of pre-training."""
    sequences = dataset.pairs(texts, images)
    if "rank" in network.heads:
        return head_outputs(network, runtime, "rank", sequences)[:, 0]
    return head_outputs(network, runtime, "match", sequences).diff(dim=1)[:, 0]


def pair_scores(
    network: FusionNetwork, runtime: Runtime, dataset: FusionDataset, texts: Indices, images: Indices
) -> Floats:
    """`match_logits` for any number of pairs. Each is computed once, and those of one image together."""
    distinct, places = np.unique(images * len(dataset) + texts, return_inverse=True)

    def compute(block: range) -> Tensor:
        images, texts = np.divmod(distinct[block.start : block.stop], len(dataset))
        return match_logits(network, runtime, dataset, texts, images)[:, None]

    return divided(len(distinct), 1, "pairs", compute)[places, 0]
