"""How a vision-language model reads a text for the heads: as a user's message, with the IMG tokens as its reply."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from diptych.data.text.tidying import tidy
from diptych.methods.ground.language import LanguageModel
from diptych.methods.ground.opening import SightedLanguageModel
from diptych.methods.ground.requests import sometimes_requested
from diptych.methods.ground.sequences import Ids, Rows, Script
from diptych.methods.ground.shape import GroundConfig
from diptych.models.transfer import to_device
from diptych.shared.vlm.template import Turn

_STAND_IN = "Zebra"


class ChatScript(Script):
    lm: SightedLanguageModel

    def __init__(self, config: GroundConfig, lm: SightedLanguageModel) -> None:
        super().__init__(config, lm)
        lm.pooled_layers = config.pooled_layers
        template = lm.vlm.template
        before, _, after = template.prompt([Turn("user", [_STAND_IN])]).text.rpartition(_STAND_IN)
        self._gap = " " if before.endswith(" ") else ""  # A space belongs to the word after it.
        self.start = template.prompt_ids(before.removesuffix(" "))
        self.closing = template.ids(after)

    def texts(self, texts: Sequence[str], follow_prompt: bool = False) -> list[Ids]:
        return self.lm.words.ids([self._gap + tidy(text) for text in texts])

    def training_texts(self, texts: Sequence[str]) -> list[Ids]:
        return self.texts(list(map(sometimes_requested, texts)))

    def add_texts(self, rows: Rows, texts: dict[int, Ids]) -> None:
        """Without labels: when to show an image is learned apart."""
        for text in texts.values():
            ids = self.start + text + self.closing
            rows.blocks.append(len(rows.ids) + len(ids))
            rows.add(ids + self.block[: self.config.tokens_read])

    def states(self, rows: Rows, hidden: Tensor, offsets: range) -> Tensor:
        """Each is followed by the pooled layers' means over the text's own tokens."""
        width = self.config.lm_width
        starts = torch.from_numpy(np.cumsum([0, *rows.lengths[:-1]])) + len(self.start)
        stops = torch.maximum(torch.tensor(rows.blocks) - len(self.closing), starts + 1)
        places = torch.arange(len(hidden))
        shares = ((places >= starts[:, None]) & (places < stops[:, None])) / (stops - starts)[:, None]
        means = to_device(shares, hidden.device) @ hidden[:, width:].detach()
        own = super().states(rows, hidden[:, :width], offsets)
        return torch.cat([own, means[:, None].expand(-1, len(offsets), -1)], dim=2)


def script_for(config: GroundConfig, lm: LanguageModel) -> Script:
    return ChatScript(config, lm) if isinstance(lm, SightedLanguageModel) else Script(config, lm)
