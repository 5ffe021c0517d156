"""`diptych blend`."""

import os
from pathlib import Path
from typing import Any

from diptych.commands.torch_models import MODELS
from diptych.console import one_line, warn
from diptych.errors import InputError
from diptych.files import refuse_used, staged
from diptych.models.encoder import Pretrained
from diptych.models.folder import save_model
from diptych.models.privacy import card_without_paths
from diptych.shared.contrastive.trainable import blend_with_base
from diptych.training.lineage import seen_by_all


def blend(
    model: str | os.PathLike[str], base: str | os.PathLike[str], *, out: str | os.PathLike[str], share: float = 0.5
) -> dict[str, Any]:
    """Write a model folder whose weights lie `share` of the way from a fine-tuned model back to its base."""
    target = Path(os.path.abspath(out))
    if not 0 <= share <= 1:
        raise InputError(f"--share is the base model's fraction of the mix, from 0 to 1, not {share}.")
    refuse_used(target)
    tuned = MODELS.dual_encoder(model)
    original = MODELS.dual_encoder(base)
    tuned_config = tuned.model.config
    base_config = original.model.config
    tuned_shape = tuned_config.without_merging()
    base_shape = base_config.without_merging()
    is_compatible = (
        tuned_shape.image.transformer == base_shape.image.transformer
        and tuned_shape.text.transformer == base_shape.text.transformer
        and tuned_config.text.compact_words == base_config.text.compact_words
        and tuned.tokenizer.vocabulary == original.tokenizer.vocabulary
    )
    if not is_compatible:
        raise InputError(f"{model} was not fine-tuned from {base}: their layers or tokenizers differ.")
    # The base under the tuned model's image size and text length.
    resized_config = base_config.model_copy(update={"image": tuned_config.image, "text": tuned_config.text})
    resized = original.model.reconfigured(resized_config)
    blend_with_base(tuned.model, resized, share)
    sources = f"    {1 - share:.0%} {one_line(os.fspath(model))}\n    {share:.0%} {one_line(os.fspath(base))}\n"
    sources = card_without_paths(sources, [os.fspath(model), os.fspath(base)])
    if tuned.head is not None or tuned.hubs is not None:
        warn(f"The {'classifier' if tuned.head else 'correction for hubs'} of {model} is left out of the blend.")
    with staged(target) as draft:
        save_model(
            draft,
            Pretrained(tuned.model, tuned.tokenizer),
            f"# A dual encoder blended with Diptych\n\nIts weights are a mix of:\n\n{sources}",
        )
        seen_by_all([model, base])[0].write(draft)
    return {"model": os.fspath(out), "share": share}
