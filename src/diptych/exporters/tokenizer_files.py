"""Our tokenizer as files that carry its rules, for readers that know nothing of Diptych."""

from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
import torch
from torch import Tensor

from diptych.data.text.tokenizer import Tokenizer
from diptych.files import write_json
from diptych.models.importers.processors import normalizing_first

_NEW_END = "<|end_of_caption|>"
_RARE_CHARACTERS = "~ é 語 ꙮ"


def write_tokenizer(folder: Path, tokenizer: Tokenizer, masks_padding: bool) -> None:
    """The files that Transformers' AutoTokenizer reads."""
    rules = tokenizer.rules
    settings: dict[str, Any] = {
        "model_max_length": rules.max_length,
        "model_input_names": ["input_ids", "attention_mask"] if masks_padding else ["input_ids"],
        "padding_side": "right",
        "split_special_tokens": True,  # A "</s>" in a caption is text, not an end token.
    }
    if rules.backend == "siglip":
        tokenizer.save(folder)
        token_of = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.vocabulary).id_to_piece
        settings |= {"tokenizer_class": "SiglipTokenizer", "do_lower_case": rules.lower_case}
    else:
        complete = _with_rules(tokenizer)
        complete.save(str(folder / "tokenizer.json"))
        token_of = complete.id_to_token
        # A family's own class would build its usual pipeline, and ignore the one in the file.
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    roles = {"bos": rules.start_ids[:1], "eos": rules.end_ids[-1:], "pad": (rules.pad_id,), "unk": (rules.unknown_id,)}
    settings |= {f"{role}_token": token_of(id_) for role, ids in roles.items() for id_ in ids if id_ is not None}
    write_json(folder / "tokenizer_config.json", settings)


def with_last_end_token(tokenizer: Tokenizer, words: Tensor) -> tuple[Tokenizer, Tensor]:
    """Give the end token the highest id and no other use, by a copy of its row in `words` if need be.

    CLIP in both libraries finds a text's end by that token's first appearance, or by the highest id. Transformers
    does the second whenever the end token's id is 2, as in the tokenizers that we train.
    """
    rules = tokenizer.rules
    if rules.backend == "siglip":  # Its end token is 1 and never part of a text.
        return tokenizer, words
    (end,) = rules.end_ids
    if end == tokenizer.size - 1 and end not in tokenizer.pieces([_RARE_CHARACTERS])[0]:
        return tokenizer, words
    extended = tokenizers.Tokenizer.from_str(tokenizer.vocabulary.decode())
    extended.add_special_tokens([_NEW_END])
    new_end = extended.token_to_id(_NEW_END)
    renumbered = Tokenizer(rules.model_copy(update={"end_ids": (new_end,)}), extended.to_str().encode())
    return renumbered, torch.cat([words[:new_end], words[end : end + 1]])


def _with_rules(tokenizer: Tokenizer) -> Any:
    rules = tokenizer.rules
    vocabulary = tokenizer.vocabulary
    if rules.lower_case:
        vocabulary = normalizing_first(vocabulary, [{"type": "Lowercase"}])
    complete = tokenizers.Tokenizer.from_str(vocabulary.decode())
    complete.no_padding()
    complete.no_truncation()
    # The template's syntax would trip over some tokens' spellings, so they go by labels.
    special = {f"token{id_}": id_ for id_ in (*rules.start_ids, *rules.end_ids)}
    complete.post_processor = tokenizers.processors.TemplateProcessing(
        single=[*(f"token{id_}" for id_ in rules.start_ids), "$A", *(f"token{id_}" for id_ in rules.end_ids)],
        special_tokens=[
            {"id": label, "ids": [id_], "tokens": [complete.id_to_token(id_)]} for label, id_ in special.items()
        ],
    )
    return complete
