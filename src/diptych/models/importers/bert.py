"""BERT, MiniLM and XLM-R under our names."""

from dataclasses import dataclass, replace

from diptych.data.text.tokenizer import Tokenizer
from diptych.models.config import TransformerConfig
from diptych.models.dual_encoder import Weights
from diptych.models.importers.blocks import BlockNames, backbone, block_weights, layer_weights, transformer_config
from diptych.models.importers.processors import import_tokenizer
from diptych.models.importers.source import Source

FAMILIES = ("bert", "xlm-roberta", "roberta")
WORD_HEAD = ("head.", "word_bias")  # how the names of a masked language model's head begin
_BLOCKS = BlockNames(
    ("attention.self.query", "attention.self.key", "attention.self.value"),
    "attention.output.dense",
    "attention.output.LayerNorm",
    "intermediate.dense",
    "output.dense",
    "output.LayerNorm",
)
_OPTIONAL_LAYERS = {
    "pooler": ("pooler.dense",),
    "head.linear": ("cls.predictions.transform.dense", "lm_head.dense", "cls.dense"),
    "head.norm": ("cls.predictions.transform.LayerNorm", "lm_head.layer_norm", "cls.layer_norm"),
}


@dataclass(frozen=True)
class Bert:
    shape: TransformerConfig
    weights: Weights
    tokenizer: Tokenizer

    def first_layers(self, count: int) -> "Bert":
        layers = self.shape.layers
        dropped = tuple(f"transformer.blocks.{number}." for number in range(count, len(layers)))
        weights = {name: tensor for name, tensor in self.weights.items() if not name.startswith(dropped)}
        return Bert(self.shape.model_copy(update={"layers": layers[:count]}), weights, self.tokenizer)

    def with_one_type(self) -> "Bert":
        """For plain text: type 0 is a constant, so it joins the positions. The pooler goes too."""
        weights = {name: tensor for name, tensor in self.weights.items() if not name.startswith("pooler.")}
        weights["positions"] = weights["positions"] + weights.pop("types")[0]
        return replace(self, weights=weights)


def import_bert(source: Source, flag: str) -> Bert:
    is_bert = source.family(FAMILIES, flag) == "bert"
    with source.explaining_gaps():
        settings = source.config
        if settings.get("position_embedding_type", "absolute") != "absolute":
            raise ValueError("its positions are relative")
        shape = transformer_config(settings, post_norm=True, input_norm=True)
        # RoBERTa counts positions from one past its padding id.
        first = 0 if is_bert else settings.get("pad_token_id", 1) + 1
        weights = bert_weights(backbone(source.weights()), len(shape.layers), first)
        return Bert(shape, weights, import_tokenizer(source, len(weights["positions"])))


def bert_weights(stored: Weights, depth: int, first_position: int) -> Weights:
    weights = block_weights(stored, "encoder.layer", _BLOCKS, depth)
    weights |= layer_weights(stored, "embeddings.LayerNorm", "input_norm")
    weights["words"] = stored["embeddings.word_embeddings.weight"]
    weights["positions"] = stored["embeddings.position_embeddings.weight"][first_position:]
    weights["types"] = stored["embeddings.token_type_embeddings.weight"]
    for ours, names in _OPTIONAL_LAYERS.items():
        for theirs in names:
            if f"{theirs}.weight" in stored:
                weights |= layer_weights(stored, theirs, ours)
    for name in stored.keys() & {"cls.predictions.bias", "lm_head.bias", "cls.bias"}:
        weights["word_bias"] = stored[name]
    return {name: tensor.float() for name, tensor in weights.items()}
