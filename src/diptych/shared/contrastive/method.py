"""What the methods that train a dual encoder have in common."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from diptych.data.splits.seen import Seen, Traces
from diptych.data.text.templates import fill, resolve_templates
from diptych.engine.checkpoints import LoopState
from diptych.evaluation.verdict import Change
from diptych.files import digest
from diptych.models.encoder import Pretrained
from diptych.models.folder import save_model
from diptych.shared.contrastive.config import DualOptions
from diptych.shared.contrastive.evaluator import MatchingEvaluator, fitted_label_scale
from diptych.shared.contrastive.task import DualTask
from diptych.shared.contrastive.workload import Scored, keys_of
from diptych.training.card import ModelCard, classifier_card
from diptych.training.evaluator import validation_scores
from diptych.training.lineage import templates_of
from diptych.training.method import Method
from diptych.training.run import Run
from diptych.training.splits import DatasetSplits, read_splits

Options = TypeVar("Options", bound=DualOptions)
_MOST_STREAMED_REMEMBERED = 100_000  # rows, which take a minute or two to read


class ContrastiveMethod(Method[Options]):
    splits: DatasetSplits
    task: DualTask[Any]
    evaluator: MatchingEvaluator

    def __init__(self, requested: Options, run: Run, base: str | None, need_text: bool | None = True) -> None:
        """A stored run has its own templates. A new one takes those of `base`, unless it is given any."""
        if run.record is not None and requested.templates in ([], run.record.requested["templates"]):
            requested = requested.replace(templates=run.record.resolved["templates"])
        super().__init__(requested.replace(templates=requested.templates or templates_of(base)), run)
        self.templates = resolve_templates(self.requested.templates)
        self.splits = read_splits(self.requested, need_text)
        has_labels = any(dataset.classes for dataset in (self.splits.train, *self.splits.scored))
        has_several = any(len(source.samples) > len(source.images) for source in self.splits.sources)
        comes_singly = requested.captions_per_image == 1
        requested.require(
            "no image that is held in memory has several rows", has_several or comes_singly, "captions_per_image"
        )
        requested.require("no set has labels", has_labels, "class_names")

    def fingerprints(self) -> dict[str, str]:
        return {"--templates": digest(*self.templates)}

    def card(self) -> ModelCard:
        if (head := self.evaluator.fitted.head) is not None:
            return classifier_card(head)
        config = self.task.model.config
        usage = f"""It takes images of {config.image.preprocess.size} pixels and texts of up to \
{config.text.rules.max_length} tokens, and gives unit embeddings of width {config.embed_width}.
The licences of the base model and of the data apply to it.

```python
import diptych

model = diptych.load("path/to/this/folder")
scores = model.embed_texts(["a description"]) @ model.embed_images(["image.jpg"]).T
```"""
        return ModelCard("A dual encoder", "zero-shot-image-classification", usage)

    def save(self, folder: Path, card: str) -> None:
        fitted = self.evaluator.fitted
        save_model(folder, Pretrained(self.task.model, self.task.encoder.tokenizer, fitted.head, fitted.hubs), card)

    def _scored_splits(self, task: DualTask[Any], is_scored_before: bool, is_scored_apart: bool) -> list[Scored]:
        scored = []
        for dataset in self.splits.scored:
            texts = {sample.caption for sample in dataset.samples if sample.caption}
            texts |= {fill(template, name) for name in dataset.classes for template in self.templates}
            is_validated = any(dataset is val for val in self.splits.val)
            scored.append(Scored(keys_of(task, dataset.images, texts), is_validated, is_scored_before, is_scored_apart))
        return scored

    def _cache_when_scored(self, scored_splits: Sequence[Scored]) -> None:
        """Have the cache keep the features of the splits that are scored more than once."""
        for scored in scored_splits:
            if scored.is_validated or scored.is_scored_before:
                for feed, keys in zip(self.task.feeds, scored.keys, strict=True):
                    feed.expect_again(keys)

    def _calibrate(self, changes: list[Change]) -> None:
        """Store the label scale and the templates that `classify` uses."""
        model = self.task.model
        model.set_label_scale(fitted_label_scale(validation_scores(self.splits, changes)) or model()[0].item())
        model.set_templates(self.templates)

    def seen(self, state: LoopState) -> Seen:
        """The streamed rows of the run's steps are read once more for this."""
        splits = self.splits
        if not any(source.stream for source in splits.sources):
            return splits.seen
        drawn = self.task.order.streamed_samples(state.step, self.task.encoder.workers)
        traces = Traces.of(list(islice(drawn, _MOST_STREAMED_REMEMBERED)), splits.group)
        return splits.seen | Seen(traces, is_complete=next(drawn, None) is None)
