"""A trained model's README.md."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from diptych import console
from diptych.models.class_head import ClassHead
from diptych.models.privacy import card_without_paths


@dataclass(frozen=True)
class ModelCard:
    title: str
    pipeline_tag: str  # the hub's name for the task
    usage: str = ""  # in Markdown
    paths: Sequence[str] = ()  # that the facts may name, beside those of the options

    def text(self, result: dict[str, Any], facts: dict[str, str], paths: Sequence[str]) -> str:
        paragraphs = [console.printable(result["verdict"])]
        if result["drift"]:
            paragraphs.append(result["drift"]["summary"])
        # An indented block keeps users' names from being read as Markdown.
        paragraphs.append("\n".join(f"    {name:<10} {console.one_line(value)}" for name, value in facts.items()))
        findings = card_without_paths("\n\n".join(paragraphs), [*paths, *self.paths])
        return f"""---
library_name: diptych
pipeline_tag: {self.pipeline_tag}
---

# {self.title} trained with Diptych

{findings}

{self.usage}
"""


def classifier_card(head: ClassHead) -> ModelCard:
    labels = "every one that fits" if head.is_multi_label else "one"
    usage = f"""It has {len(head.labels):,} classes, and gives an image {labels}. The licences of its encoder and of \
the data apply to it.

```python
import diptych

model = diptych.load("path/to/this/folder")
print(model.predict(["image.jpg"]), model.classify(["image.jpg"]))
```"""
    return ModelCard("A classifier", "image-classification", usage)
