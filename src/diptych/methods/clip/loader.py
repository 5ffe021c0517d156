"""Opening the checkpoints of a `train clip` run."""

from diptych.engine.run_folder import RunFolder, RunRecord
from diptych.methods.clip.base_model import clip_at_checkpoint
from diptych.models.encoder import Pretrained
from diptych.shared.contrastive.loader import DualEncoderLoader


class ClipLoader(DualEncoderLoader):
    def at_checkpoint(self, run: RunFolder, record: RunRecord, step: int) -> Pretrained:
        return clip_at_checkpoint(run, record, step, self.models.dual_encoder)
