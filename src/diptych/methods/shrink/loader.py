"""Opening the checkpoints of a `shrink` run."""

from diptych.engine.run_folder import RunFolder, RunRecord
from diptych.methods.shrink.students import student_at_checkpoint
from diptych.models.encoder import Pretrained
from diptych.shared.contrastive.loader import DualEncoderLoader


class ShrinkLoader(DualEncoderLoader):
    def at_checkpoint(self, run: RunFolder, record: RunRecord, step: int) -> Pretrained:
        return student_at_checkpoint(run, step)
