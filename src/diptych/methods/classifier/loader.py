"""Opening a classifier, as a dual encoder that carries its head."""

from diptych.engine.frozen_encoder import fingerprint_of
from diptych.errors import InputError
from diptych.methods.classifier.folder import CLASSIFIER, read_classifier
from diptych.models.copies import ENCODER
from diptych.models.encoder import Encoder, Pretrained
from diptych.shared.contrastive.loader import DualEncoderLoader
from diptych.training.frozen_models import FrozenModels
from diptych.training.lineage import Name
from diptych.training.loading import LoadSettings, model_folder


class ClassifierLoader(DualEncoderLoader):
    KIND = CLASSIFIER

    def parts(self, name: Name) -> Pretrained:
        return self._assembled(FrozenModels(name))

    def load(self, frozen: FrozenModels, settings: LoadSettings) -> Encoder:
        return self.ready(self._assembled(frozen), settings)

    def _assembled(self, frozen: FrozenModels) -> Pretrained:
        folder = model_folder(frozen.model)
        parts = read_classifier(folder)
        name = frozen.find(ENCODER, parts.config.encoder or str(folder / ENCODER))
        frozen.require(ENCODER, name)
        encoder = self.models.dual_encoder(name)
        # A revision on the hub cannot change, so only another copy is hashed.
        if name != parts.config.encoder and fingerprint_of(encoder) != parts.config.encoder_fingerprint:
            raise InputError(f"The encoder at {name} is not the one that {frozen.model} was trained with.")
        return parts.on(encoder)
