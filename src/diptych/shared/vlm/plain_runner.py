"""Runs any family through its own `forward` and `generate`, one sequence at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from diptych.models.decoding import Hypothesis, drawn_tokens
from diptych.models.quieting import quietly
from diptych.shared.recent import Recent
from diptych.shared.vlm.backbone import Backbone
from diptych.shared.vlm.runner import OnToken, Runner, Search
from diptych.shared.vlm.template import Prompt

_FEATURES_KEPT = 16  # prompts' images


class PlainRunner(Runner):
    def __init__(self, backbone: Backbone, tiles: int | None) -> None:
        self._backbone = backbone
        self._tiles = tiles
        self._features = Recent[Any](_FEATURES_KEPT)
        self.is_vision_frozen = True

    def length(self, prompt: Prompt) -> int:
        return self.inputs(prompt, prompt.reply)["input_ids"].shape[1]

    def inputs(self, prompt: Prompt, ending: Sequence[int]) -> dict[str, Tensor]:
        backbone = self._backbone
        images = [still.open() for still in prompt.stills]
        inputs = backbone.inputs(prompt.text, images, self._tiles, backbone.template.adds_start(prompt.text))
        ids = inputs["input_ids"]
        # Masks and token types go on as they are at the last token, which is text.
        places = torch.arange(ids.shape[1] + len(ending), device=ids.device).clamp(max=ids.shape[1] - 1)
        by_token = ("attention_mask", "cross_attention_mask", "token_type_ids", "mm_token_type_ids")
        inputs |= {name: inputs[name][:, places] for name in by_token if name in inputs}
        return inputs | {"input_ids": torch.cat([ids, ids.new_tensor([ending])], dim=1)}

    def reply_logits(self, prompts: Sequence[Prompt]) -> Tensor:
        parts = []
        for prompt in prompts:
            inputs = self.inputs(prompt, prompt.reply[:-1])
            with self._reusing_features(prompt), self._backbone.runtime.autocast():
                logits = self._backbone.model(**inputs, use_cache=False, logits_to_keep=len(prompt.reply)).logits
            parts.append(logits[0, -len(prompt.reply) :].float())
        return torch.cat(parts)

    @torch.no_grad()
    def write(self, prompts: Sequence[Prompt], search: Search, on_token: OnToken | None = None) -> list[Hypothesis]:
        return [self._generated(number, prompt, search, on_token) for number, prompt in enumerate(prompts)]

    def _generated(self, number: int, prompt: Prompt, search: Search, on_token: OnToken | None) -> Hypothesis:
        import transformers

        backbone = self._backbone
        rules = search.rules
        inputs = self.inputs(prompt, prompt.reply)
        start = inputs["input_ids"].shape[1] - len(prompt.reply)
        log_probs = []

        def follow_rules(ids: Tensor, logits: Tensor) -> Tensor:
            scores = rules.applied(backbone.template.choosable(logits)[None], ids[None, :, start:])[0]
            # On an Apple GPU, Transformers sees the end one step late, and then drops that step.
            has_ended = ids.shape[1] > start + len(prompt.reply) and int(ids[0, -1]) == rules.end
            if search.beams > 1 or has_ended:
                return scores
            token = int(scores.argmax())
            if search.draws is not None:
                draw = search.draws[number, ids.shape[1] - start, None].to(scores.device)
                token = int(drawn_tokens(scores, draw, search.temperature, search.top_p))
            log_probs.append(float(scores[0, token]))
            if on_token is not None and token != rules.end:
                on_token(number, token)
            return torch.full_like(scores, -torch.inf).index_fill_(1, ids.new_tensor([token]), 0)

        # The model's own settings would sample, and add penalties.
        settings = {"do_sample": False, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
        with self._reusing_features(prompt), backbone.runtime.autocast(), quietly(transformers):
            written = backbone.model.generate(
                **inputs,
                **settings,
                num_beams=search.beams,
                length_penalty=search.length_penalty if search.beams > 1 else 1.0,
                max_new_tokens=rules.max_length + 1 - len(prompt.reply),
                eos_token_id=rules.end,
                pad_token_id=rules.end,
                logits_processor=transformers.LogitsProcessorList([follow_rules]),
            )
        return Hypothesis([token for token in written[0, start:].tolist() if token != rules.end], sum(log_probs))

    @contextmanager
    def _reusing_features(self, prompt: Prompt) -> Iterator[None]:
        """Nearly every family encodes its images in one method, whose results are kept."""
        model = self._backbone.model.base_model
        encode = getattr(model, "get_image_features", None)
        if encode is None or not self.is_vision_frozen:
            yield
            return

        @wraps(encode)
        def remembered(*arguments: Any, **named: Any) -> Any:
            # Beams may repeat the pixels, which gives another result.
            shapes = [value.shape for value in (*arguments, *named.values()) if isinstance(value, Tensor)]
            key = *(still.key for still in prompt.stills), *shapes[:1]
            return self._features.get(key, lambda: encode(*arguments, **named))

        model.get_image_features = remembered
        try:
            yield
        finally:
            del model.get_image_features
