"""What a run's steps and its model cost."""

from functools import cached_property

from diptych.engine.task import Phase, trainable_parameters
from diptych.methods.vlm.task import VlmBatch, VlmTask
from diptych.models.copies import weight_bytes
from diptych.models.hub import is_local
from diptych.training.workload import Remaining, Workload

_BATCHES_OF_A_DRY_RUN = 3


class VlmWorkload(Workload):
    _task: VlmTask

    def probe_batch(self, step: int = 0) -> VlmBatch:
        return (
            self._encoded_batches[step % _BATCHES_OF_A_DRY_RUN]
            if self._task.options.dry_run
            else super().probe_batch(step)
        )

    def step_seconds(self, phase: Phase) -> float:
        self.probe_batch()  # Encoding is no part of a step.
        return super().step_seconds(phase)

    def model_bytes(self, rest: Remaining) -> int:
        task = self._task
        trained = sum(weight.nbytes for weight in trainable_parameters(task.module).values())
        if task.options.train == "all":
            return trained
        base = task.model.backbone.name
        return 2 * trained + (weight_bytes(base) if is_local(base) else 0)

    @cached_property
    def _encoded_batches(self) -> list[VlmBatch]:
        """A dry run has filled no cache."""
        batches = [Workload.probe_batch(self, step) for step in range(_BATCHES_OF_A_DRY_RUN)]
        for prompt in (prompt for batch in batches for prompt in batch.prompts):
            self._task.model.runner.length(prompt)
        return batches
