"""A task whose loss is the mean over independent rows. It divides each batch among the processes."""

from abc import abstractmethod

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from diptych.data.sampling.order import WeightedRows
from diptych.distributed import current_world
from diptych.engine.config import TrainOptions
from diptych.engine.passes import Passes
from diptych.engine.task import Losses, Phase, Task
from diptych.models.runtime import Runtime

Rows = NDArray[np.int64]


class RowTask(Task[Rows]):
    order: WeightedRows

    def __init__(self, module: nn.Module, rows: int, options: TrainOptions, runtime: Runtime) -> None:
        assert options.batch_size is not None
        self.module = module.to(runtime.device)
        self.options = options
        self.runtime = runtime
        self.order = WeightedRows([rows], [], options.batch_size * options.accumulate, options.seed)

    @abstractmethod
    def row_losses(self, rows: Rows) -> Tensor:
        """One for each of these rows."""

    def batch(self, step: int, phase: Phase) -> Rows:
        return self.order.rows_at(step)

    def losses(self, batch: Rows, passes: Passes) -> Losses:
        world = current_world()
        with self.runtime.autocast():
            total = self.row_losses(batch[world.part(len(batch))]).sum()
        return Losses({"rows": total * world.size / len(batch)}, len(batch))
