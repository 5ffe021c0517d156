"""Tiny Transformers checkpoints with random weights, saved as the library saves them."""

import io
import json
import string

import pytest
import sentencepiece
import tokenizers
import torch

from diptych.errors import InputError
from diptych.models.hub import locate
from tests.pictures import COLOURS, SHAPES
from tests.vlms import VLMS

SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
VISION = SMALL | {"image_size": 32, "patch_size": 8}
WORDS = ["a", "photo", "of", "that", "is", *COLOURS, *SHAPES]


def from_hub(name):
    try:
        return locate(name)
    except InputError as error:
        pytest.skip(f"The hub cannot be reached: {error}")


class Checkpoints:
    """`checkpoints["clip"]` is that family's folder, made on first use."""

    def __init__(self, root):
        self.root = root

    def __getitem__(self, family):
        import transformers

        folder = self.root / family
        if not folder.exists():
            folder.mkdir()
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                torch.manual_seed(1)
                model, *processors = BUILDERS[family](transformers, folder)
                # Default initialisation has zero biases and unit norms, which would hide a mix-up.
                for name, parameter in model.named_parameters():
                    if not name.startswith("logit"):
                        parameter.add_(0.1 * torch.randn_like(parameter))
            for part in (model, *processors):
                part.save_pretrained(folder)
        return folder


def _clip(transformers, folder):
    letters = list(string.ascii_lowercase + string.digits + ".")
    tokens = [*letters, *(letter + "</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer(vocab={token: number for number, token in enumerate(tokens)}, merges=[])
    ids = {"bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1}
    text = SMALL | ids | {"vocab_size": len(tokens), "max_position_embeddings": 40}
    config = transformers.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=24)
    processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    return transformers.CLIPModel(config), tokenizer, processor


def _siglip_with(transformers, tokenizer):
    text = SMALL | {"vocab_size": len(tokenizer), "max_position_embeddings": 16, "bos_token_id": 2, "eos_token_id": 1}
    model = transformers.SiglipModel(transformers.SiglipConfig(text_config=text, vision_config=VISION))
    model.logit_scale.fill_(2.5)
    model.logit_bias.fill_(-5)
    return model, tokenizer, transformers.SiglipImageProcessorPil(size={"height": 32, "width": 32})


def _siglip(transformers, folder):
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*WORDS * 20, string.ascii_lowercase, string.digits, "<unk>"]),
        model_writer=pieces,
        vocab_size=60,
        hard_vocab_limit=False,
        character_coverage=1.0,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        minloglevel=2,
    )
    (folder / "spiece.model").write_bytes(pieces.getvalue())
    return _siglip_with(transformers, transformers.SiglipTokenizer(str(folder / "spiece.model")))


def _siglip2(transformers, folder):
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", ".", *string.ascii_letters, *string.digits]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    settings = {"add_bos_token": False, "add_eos_token": True, "padding_side": "right"}
    return _siglip_with(transformers, transformers.GemmaTokenizer(vocab=vocabulary, merges=[], **settings))


def _vit(transformers, folder):
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**VISION))
    return model, transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})


def _dinov2(transformers, folder, swiglu=False):
    # As in the real ones, the positions are stored for a larger image than the processor gives.
    settings = {name: value for name, value in VISION.items() if name != "intermediate_size"} | {"image_size": 56}
    model = transformers.Dinov2Model(transformers.Dinov2Config(**settings, use_swiglu_ffn=swiglu))
    return model, transformers.BitImageProcessorPil(size={"shortest_edge": 36}, crop_size={"height": 32, "width": 32})


def _bert(transformers, folder):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", *WORDS]
    tokenizer = transformers.BertTokenizer(vocab={token: number for number, token in enumerate(tokens)})
    config = transformers.BertConfig(**SMALL, vocab_size=len(tokens), max_position_embeddings=40)
    return transformers.BertForMaskedLM(config), tokenizer


def _xlm_roberta(transformers, folder):
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "▁", ".", *(f"▁{word}" for word in WORDS), "<mask>"]
    tokenizer = transformers.XLMRobertaTokenizer(vocab=[(token, -1.0) for token in tokens])
    config = transformers.XLMRobertaConfig(**SMALL, vocab_size=len(tokens), max_position_embeddings=42)
    return transformers.XLMRobertaModel(config), tokenizer


def _chinese_clip(transformers, folder):
    """A family without an importer."""
    bert, tokenizer = _bert(transformers, folder)
    text = SMALL | {"vocab_size": bert.config.vocab_size, "max_position_embeddings": 40}
    config = transformers.ChineseCLIPConfig(
        text_config=text, vision_config=VISION | {"image_size": 48}, projection_dim=20
    )
    sizes = {"size": {"shortest_edge": 48}, "crop_size": {"height": 48, "width": 48}}
    return transformers.ChineseCLIPModel(config), tokenizer, transformers.ChineseCLIPImageProcessorPil(**sizes)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _language_tokenizer(transformers, has_start):
    """Byte-level, so that it spells anything."""
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator([" ".join(["a", *WORDS])] * 5, trainer)
    if has_start:
        bpe.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token="<s>" if has_start else None, eos_token="</s>"
    )


def _language_model(family, has_start=True, **settings):
    def build(transformers, folder):
        tokenizer = _language_tokenizer(transformers, has_start)
        ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1, "vocab_size": len(tokenizer) + 3}
        shape = {"hidden_size": 32, "num_hidden_layers": 2} | ids | settings
        return transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(family, **shape)
        ), tokenizer

    return build


_ATTENDING = {"num_attention_heads": 4, "max_position_embeddings": 256}
_GATED = _ATTENDING | {"intermediate_size": 64, "num_key_value_heads": 2}
LANGUAGE_MODELS = {
    "llama": _language_model("llama", **_GATED, tie_word_embeddings=True),
    "qwen3": _language_model("qwen3", has_start=False, **_GATED, head_dim=8, tie_word_embeddings=False),
    "gpt2": _language_model("gpt2", **_ATTENDING),
    "opt": _language_model("opt", **_ATTENDING, ffn_dim=48, word_embed_proj_dim=24, do_layer_norm_before=False),
    "gemma2": _language_model("gemma2", **_GATED, head_dim=8, sliding_window=24, final_logit_softcapping=2.0),
    "bloom": _language_model("bloom", n_head=4),
    "mamba": _language_model("mamba", state_size=4),
}


def write_painter(folder, hf):
    """A tiny Stable Diffusion pipeline that paints 16 pixels."""
    import diffusers
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(hf["clip"], model_max_length=32)
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    small = {"block_out_channels": [8], "norm_num_groups": 4, "layers_per_block": 1}
    diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(**small),
        text_encoder=transformers.CLIPModel.from_pretrained(hf["clip"]).text_model,
        tokenizer=tokenizer,
        unet=diffusers.UNet2DConditionModel(16, cross_attention_dim=32, attention_head_dim=2, **blocks, **small),
        scheduler=diffusers.DDIMScheduler(clip_sample=False, steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)
    return folder


BUILDERS = (
    LANGUAGE_MODELS
    | VLMS
    | {
        "clip": _clip,
        "chinese-clip": _chinese_clip,
        "siglip": _siglip,
        "siglip2": _siglip2,
        "vit": _vit,
        "dinov2": _dinov2,
        "dinov2-swiglu": lambda transformers, folder: _dinov2(transformers, folder, swiglu=True),
        "bert": _bert,
        "xlm-roberta": _xlm_roberta,
    }
)
