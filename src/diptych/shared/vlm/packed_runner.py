"""Runs the language model on packed prefix trees, with the images' cached tokens spliced in.

Shapes: R rows of Q new tokens, T tokens in a row so far, B sequences with W beams, width D, vocabulary V.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from diptych.models.decoding import Hypothesis, beam_search, sample
from diptych.models.transfer import to_device
from diptych.shared.vlm.backbone import Backbone
from diptych.shared.vlm.image_tokens import ImageEncoder
from diptych.shared.vlm.packing import Packed, pack
from diptych.shared.vlm.runner import OnToken, Runner, Search
from diptych.shared.vlm.template import Ids, Prompt

FULL, SLIDING = LAYER_TYPES = ("full_attention", "sliding_attention")
_EVEN_LENGTH_PER_WIDTH = 4


class PackedRunner(Runner):
    def __init__(self, backbone: Backbone, images: ImageEncoder, images_see_ahead: bool) -> None:
        self.images = images
        self._backbone = backbone
        self._images_see_ahead = images_see_ahead
        self._device = backbone.runtime.device
        parameters = inspect.signature(backbone.decoder.forward).parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"  # Transformers is renaming it.

    def length(self, prompt: Prompt) -> int:
        return len(self.ids(prompt, list(map(self.images.text, prompt.stills)))) + len(prompt.reply)

    def ids(self, prompt: Prompt, image_texts: Sequence[str]) -> Ids:
        """As the processor would give them."""
        first, *others = prompt.text.split(str(self._backbone.processor.image_token))
        pieces = (image + text for image, text in zip(image_texts, others, strict=True))
        return self._backbone.template.prompt_ids(first + "".join(pieces))

    def reply_logits(self, prompts: Sequence[Prompt]) -> Tensor:
        packed, hidden, _ = self._read(prompts, [prompt.reply[:-1] for prompt in prompts], None)
        places = [
            row * hidden.shape[1] + column
            for prompt, row, path in zip(prompts, packed.rows, packed.paths, strict=True)
            for column in path[-len(prompt.reply) :]
        ]
        return self._logits(F.embedding(to_device(torch.tensor(places), self._device), hidden.flatten(0, 1)))

    @torch.no_grad()
    def write(self, prompts: Sequence[Prompt], search: Search, on_token: OnToken | None = None) -> list[Hypothesis]:
        from transformers import DynamicCache

        cache = DynamicCache()
        steps = _Steps(self, *self._read(prompts, [prompt.reply for prompt in prompts], cache), cache, on_token)
        if search.draws is not None:
            sampled = sample(steps, search.rules, search.draws, search.temperature, search.top_p)
            return [Hypothesis(ids, 0.0) for ids in sampled]
        searched = beam_search(steps, search.rules, search.beams, search.length_penalty)
        return [best[0] if best else Hypothesis([], -torch.inf) for best in searched]

    def next_logits(self, hidden: Tensor) -> Tensor:
        return self._backbone.template.choosable(self._logits(hidden))

    def embedded(self, tokens: Tensor) -> Tensor:
        return self._backbone.model.get_input_embeddings()(to_device(tokens, self._device))

    def run(self, inputs: Tensor, visible: Tensor, depths: Tensor, cache: Any) -> Tensor:
        """[R,Q,D] -> [R,Q,D]. `visible` [R,Q,T] and `depths` [R,T] end with the new tokens."""
        backbone = self._backbone
        positions = depths[:, -inputs.shape[1] :]

        def as_mask(allowed: Tensor) -> Tensor:
            dtype = backbone.runtime.dtype
            return torch.where(to_device(allowed, self._device)[:, None], 0.0, torch.finfo(dtype).min).to(dtype)

        mask: Tensor | dict[str, Tensor] = as_mask(visible)
        window = getattr(backbone.text_config, "sliding_window", None)
        kinds = getattr(backbone.text_config, "layer_types", None)
        if window and int(depths.max()) >= window:
            near = as_mask(visible & (positions[:, :, None] - depths[:, None] < window))
            mask = {FULL: as_mask(visible), SLIDING: near} if kinds else near
        cached = {} if cache is None else {self._cache_name: cache}
        with backbone.runtime.autocast():
            return backbone.decoder(
                inputs_embeds=inputs,
                attention_mask=mask,
                position_ids=to_device(positions, self._device),
                use_cache=bool(cached),
                **cached,
            ).last_hidden_state

    def _read(
        self, prompts: Sequence[Prompt], endings: Sequence[Sequence[int]], cache: Any
    ) -> tuple[Packed, Tensor, Tensor]:
        """With the hidden states [R,T,D], and what each token sees [R,T,T]."""
        images = self.images.tokens([still for prompt in prompts for still in prompt.stills])
        numbers = {}  # of each image's embeddings, as negative tokens
        count = 0
        for key, image in images.items():
            numbers[key] = range(-1 - count, -1 - count - len(image.embeddings), -1)
            count += len(image.embeddings)
        image_id = self._backbone.template.image_id
        sequences = []
        for prompt, ending in zip(prompts, endings, strict=True):
            own = (number for still in prompt.stills for number in numbers[still.key])
            texts = [images[still.key].text for still in prompt.stills]
            ids = [next(own) if token == image_id else token for token in self.ids(prompt, texts)]
            sequences.append([*ids, *ending])
        packed = pack(sequences, _EVEN_LENGTH_PER_WIDTH * self._backbone.text_config.hidden_size)
        inputs = self.embedded(packed.tokens.clamp(min=0))
        if images:
            tokens = to_device(packed.tokens, self._device)
            table = torch.cat([image.embeddings for image in images.values()]).to(inputs.dtype)
            inputs = torch.where(tokens[:, :, None] < 0, F.embedding((-1 - tokens).clamp(min=0), table), inputs)
        visible = packed.visible(self._images_see_ahead)
        return packed, self.run(inputs, visible, packed.depths, cache), visible

    def _logits(self, hidden: Tensor) -> Tensor:
        backbone = self._backbone
        with backbone.runtime.autocast():
            logits = backbone.model.get_output_embeddings()(hidden).float()
        cap = getattr(backbone.text_config, "final_logit_softcapping", None)
        return cap * (logits / cap).tanh() if cap else logits


class _Steps:
    """A `Stepper`. The key-value cache only grows, and a mask gives each beam its own ancestors."""

    def __init__(
        self,
        runner: PackedRunner,
        packed: Packed,
        hidden: Tensor,
        visible: Tensor,
        cache: Any,
        on_token: OnToken | None,
    ) -> None:
        self._runner = runner
        self._cache = cache
        self._on_token = on_token
        self._numbers = torch.arange(len(packed.rows))  # [B] of the prompts
        self._rows = torch.tensor(packed.rows)
        lasts = torch.tensor([path[-1] for path in packed.paths])
        self._first = hidden[packed.rows, lasts.tolist()]
        self._visible = visible[self._rows, lasts][:, None]  # [B,W,T]
        self._lengths = packed.depths[self._rows, lasts] + 1  # [B]
        self._depths = packed.depths

    def first(self) -> Tensor:
        return self._runner.next_logits(self._first)[:, None]

    def step(self, tokens: Tensor, parents: Tensor) -> Tensor:
        device = tokens.device
        tokens = tokens.cpu()
        if self._on_token is not None:
            for number, token in zip(self._numbers.tolist(), tokens[:, 0].tolist(), strict=True):
                self._on_token(number, token)
        used, self._rows = self._rows.unique(return_inverse=True)
        if len(used) < len(self._depths):
            self._cache.reorder_cache(used.to(device))
            self._depths = self._depths[used]
        beams = tokens.shape[1]
        ranks = (self._rows[:, None] == self._rows).tril(-1).sum(1)  # among its row's sequences
        width = (int(ranks.max()) + 1) * beams
        slots = self._rows[:, None], ranks[:, None] * beams + torch.arange(beams)  # [B,W] in [R,Q]
        inherited = self._visible.take_along_dim(parents.cpu()[:, :, None], dim=1)
        self._visible = torch.cat([inherited, F.one_hot(slots[1], width).bool()], dim=2)
        visible = F.pad(torch.eye(width, dtype=torch.bool), (inherited.shape[2], 0)).repeat(len(used), 1, 1)
        visible[slots] = self._visible
        ids, depths = torch.zeros(2, len(used), width, dtype=torch.long)
        ids[slots] = tokens
        depths[slots] = self._lengths[:, None]
        self._lengths = self._lengths + 1
        self._depths = torch.cat([self._depths, depths], dim=1)
        hidden = self._runner.run(self._runner.embedded(ids), visible, self._depths, self._cache)
        return self._runner.next_logits(hidden[slots])

    def keep(self, sequences: Tensor) -> None:
        kept = sequences.cpu()
        self._numbers = self._numbers[kept]
        self._rows = self._rows[kept]
        self._visible = self._visible[kept]
        self._lengths = self._lengths[kept]
