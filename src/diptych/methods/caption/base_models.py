"""What a run starts from, and the untrained model that is made of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from diptych import console
from diptych.data.text.corpus import Corpus
from diptych.data.text.files import read_lines
from diptych.data.text.tidying import tidy
from diptych.data.text.tokenizer import Tokenizer
from diptych.engine.frozen_encoder import FrozenEncoder
from diptych.errors import InputError
from diptych.files import digest
from diptych.methods.caption.bank import Bank
from diptych.methods.caption.concepts import mine_concepts
from diptych.methods.caption.config import CaptionOptions
from diptych.methods.caption.decoder import random_weights
from diptych.methods.caption.folder import decoder_with
from diptych.methods.caption.model import CaptionParts
from diptych.methods.caption.shape import CaptionerConfig, SpaceConfig, preset_shape
from diptych.methods.caption.targets import Targets
from diptych.methods.caption.vocabulary import train_vocabulary
from diptych.models.dual_encoder import Weights, hash_weights
from diptych.models.importers.bert import Bert, import_bert
from diptych.models.importers.source import Source
from diptych.models.loading import load_tokenizer

_MOST_LISTED_CONCEPTS = 100_000
_MOST_UNKNOWN = 0.02  # of the tokens


@dataclass(frozen=True)
class BaseModels:
    encoder: FrozenEncoder
    encoder_name: str  # with its revision, or a path
    earlier: CaptionParts | None
    bert: Bert | None
    tokenizer: Tokenizer | None  # unless one is to be trained
    listed_concepts: list[str] | None

    @classmethod
    def load(
        cls, options: CaptionOptions, encoder: FrozenEncoder, name: str, earlier: CaptionParts | None
    ) -> "BaseModels":
        bert = None if options.bert is None else _decoder_of_bert(options.bert, options.depth)
        pretrained = earlier or bert
        tokenizer = pretrained.tokenizer if pretrained else None
        if tokenizer is None and options.tokenizer is not None:
            tokenizer = load_tokenizer(options.tokenizer, 3)
        listed = None
        if options.concept_list is not None:
            listed = list(dict.fromkeys(map(tidy, read_lines(Path(options.concept_list), options.decoding()))))
            if not 0 < len(listed) <= _MOST_LISTED_CONCEPTS:
                raise InputError(f"{options.concept_list} should have from 1 to {_MOST_LISTED_CONCEPTS:,} phrases.")
        return cls(encoder, name, earlier, bert, tokenizer, listed)

    def fingerprints(self) -> dict[str, str]:
        weights: Weights = {}
        if self.earlier:
            weights = dict(self.earlier.decoder.state_dict())
        elif self.bert:
            weights = self.bert.weights
        return {
            "the encoder": self.encoder.fingerprint,
            "the starting model": hash_weights(weights),
            "the tokenizer": digest(self.tokenizer.vocabulary if self.tokenizer else b""),
            "--concept-list": digest(*self.listed_concepts or ()),
        }


def _decoder_of_bert(name: str, depth: int | None) -> Bert:
    bert = import_bert(Source.open(name), "--bert").with_one_type()
    layers = len(bert.shape.layers)
    if (depth or 0) > layers:
        raise InputError(f"--depth is at most {layers}, which {name} has.")
    end = (bert.tokenizer.rules.end_ids or (0,))[-1]
    token_embeddings = bert.weights["words"]
    # The boundary token starts as the end token.
    bert.weights["words"] = torch.cat([token_embeddings, token_embeddings[end : end + 1]])
    return bert.first_layers(depth or layers)


class Draft:
    """All of the untrained model that needs no embeddings, so that a mistake shows before the encoder runs."""

    def __init__(self, base: BaseModels, options: CaptionOptions, corpus: Corpus) -> None:
        self._base = base
        self._options = options
        self._corpus = corpus
        config = base.earlier.decoder.config if base.earlier else None
        self.languages = tuple(dict.fromkeys([*(config.languages if config else ()), *corpus.languages]))
        self._max_tokens = config.max_tokens if config else options.max_tokens or 0
        if base.bert is not None and self._max_tokens >= (positions := len(base.bert.weights["positions"])):
            raise InputError(f"{options.bert} has {positions} positions. Give a --max-tokens below that.")
        self.tokenizer = base.tokenizer or train_vocabulary(
            [tidy(text) for example in corpus.examples for text in example.texts.values()],
            options.vocab_size or 0,
            self._max_tokens,
        )
        self.targets = Targets(corpus, self.languages, self.tokenizer, self._max_tokens)
        self.warnings: list[str] = []
        self._check_spelling()
        self.new_concepts = self._concepts() if config is None and options.concepts else []

    def _check_spelling(self) -> None:
        targets = self.targets
        owners = targets.languages.repeat(targets.lengths)
        is_unknown = targets.tokens == self.tokenizer.rules.unknown_id
        for number, language in enumerate(self.languages):
            unknowns = is_unknown[owners == number]
            if unknowns.any() and (fraction := unknowns.mean()) > _MOST_UNKNOWN:
                raise InputError(
                    f"The vocabulary cannot spell {fraction:.0%} of the tokens in '{language}'. Start from a model "
                    "or tokenizer that knows this script, or leave --from, --bert and --tokenizer out."
                )
        if is_unknown.any():
            signs = sorted(set().union(*(text for example in self._corpus.examples for text in example.texts.values())))
            unknown = self.tokenizer.rules.unknown_id
            lacking = [sign for sign, ids in zip(signs, self.tokenizer.pieces(signs), strict=True) if unknown in ids]
            self.warnings.append(
                f"The vocabulary cannot spell {console.counted(int(is_unknown.sum()), 'token')} of the texts, so they "
                f"will never be written. It lacks: {' '.join(lacking[:40]) or 'some words'}"
            )

    def _concepts(self) -> list[str]:
        corpus = self._corpus
        options = self._options
        texts = [example.sentence for example in corpus.examples]
        concepts = self._base.listed_concepts or mine_concepts(texts, options.concept_count or 0, options.concept_kind)
        if not concepts:
            raise InputError(f"No concept was found in {corpus.name}. Give --concept-list, or --concepts 0.")
        return concepts

    def build(
        self, embeddings: Tensor, image_mean: Tensor | None, embed_texts: Callable[[list[str]], Tensor]
    ) -> CaptionParts:
        """`embeddings` [n,T,E] are of the corpus's inputs. New weights are drawn from torch's generator."""
        options = self._options
        earlier = self._base.earlier
        is_text = not self._corpus.has_images
        bank = self._bank(embeddings)
        config = self._config(bank)
        weights = random_weights(config)
        inherited = dict(earlier.decoder.state_dict()) if earlier else self._from_bert(config)
        of_the_bank = {"space.bank": bank.embeddings, "space.mentions": bank.mentions, "bags": bank.bags}
        for name, tensor in inherited.items():
            if name not in of_the_bank:
                weights[name][: len(tensor)] = tensor  # New languages have rows beyond the old ones.
        weights |= {name: tensor for name, tensor in of_the_bank.items() if name in weights}
        if image_mean is not None:
            weights["space.image_mean"] = image_mean
        if earlier is None:
            phrases = [options.concept_template.replace("{}", phrase) for phrase in self.new_concepts]
            concepts = embed_texts(phrases) if phrases else weights["space.concepts"]
            if options.gap != "none" and (is_text or len(concepts) > 1):
                weights["space.text_mean"] = (embeddings[:, 0] if is_text else concepts).mean(0)
            weights["space.concepts"] = torch.nn.functional.normalize(concepts - weights["space.text_mean"], dim=1)
        weights["used_tokens"] = weights["used_tokens"].maximum(
            torch.from_numpy(self.targets.counts(config.vocab_size) > 0)
        )
        if self.tokenizer.rules.unknown_id is not None:
            weights["used_tokens"][:, self.tokenizer.rules.unknown_id] = 0
        return CaptionParts(decoder_with(config, weights), self.tokenizer)

    def _bank(self, embeddings: Tensor) -> Bank:
        earlier = self._base.earlier.decoder if self._base.earlier else None
        retrieves = earlier.space.mentions is not None if earlier else self._options.concepts_by == "retrieval"
        if not retrieves and self._options.gap != "projection":
            return Bank(embeddings[:0, 0], torch.zeros(0, 0), torch.zeros(0, 0, 0))
        if earlier is not None and self._corpus.has_images:
            # The pairs teach another way to write, so the sentences no longer have a say in it.
            return replace(Bank.of_model(earlier), bags=torch.zeros(0, 0, 0))
        concepts = earlier.config.space.concepts if earlier else self.new_concepts
        bank = Bank.of_corpus(self._corpus, embeddings[:, 0], self.targets, concepts if retrieves else ())
        if earlier is None:
            return bank
        bank = Bank.of_model(earlier).joined(bank)
        # The new sentences alone would be a poor jury.
        lacks_bags = earlier.bags is None and len(earlier.space.bank) > 0
        return replace(bank, bags=torch.zeros(0, 0, 0)) if lacks_bags else bank

    def _from_bert(self, config: CaptionerConfig) -> Weights:
        if (bert := self._base.bert) is None:
            return {}
        return bert.weights | {"positions": bert.weights["positions"][: config.max_tokens + 1]}

    def _config(self, bank: Bank) -> CaptionerConfig:
        base = self._base
        options = self._options
        longest = max(1, int(np.max(self.targets.lengths)))
        assert options.gap is not None and options.frames_as is not None
        earlier = base.earlier.decoder.config if base.earlier else None
        space = SpaceConfig(
            width=base.encoder.width,
            gap=options.gap,
            bank_size=len(bank.embeddings),
            mentions=bank.mentions.shape[1],
            concepts=earlier.space.concepts if earlier else tuple(self.new_concepts),
            **{"gap_scale": options.gap_scale} if options.gap_scale else {},
        )
        shared = {
            "encoder": base.encoder_name,
            "encoder_fingerprint": base.encoder.fingerprint,
            "languages": self.languages,
            "frames_as": options.frames_as,
            "space": space,
            "bag_size": bank.bags.shape[2],
        }
        if earlier is not None:
            return earlier.model_copy(update=shared | {"longest_text": max(longest, earlier.longest_text)})
        shape = base.bert.shape if base.bert else preset_shape(options.arch or "", options.depth)
        layout = {"causal": True, "input_norm": True, "cross_attention": options.feature_as == "cross-attention"}
        of_a_new_model = {
            "transformer": shape.model_copy(update=layout),
            "rules": self.tokenizer.rules,
            "vocab_size": len(base.bert.weights["words"]) if base.bert else self.tokenizer.size + 1,
            "max_tokens": self._max_tokens,
            "longest_text": longest,
            "nearest_concepts": min(options.concepts or 0, len(self.new_concepts)),
            "concepts_in": options.concepts_in or "prefix",
            "learned_prompts": options.learned_prompts,
        }
        return CaptionerConfig.model_validate(shared | of_a_new_model)
