"""Tiny vision-language models of four families, and the plain way to run them."""

import torch

from diptych.commands.checkup.made_up import CHAT_TEMPLATE, chat_tokenizer
from tests.pictures import COLOURS, SHAPES

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
VISION = SMALL | {"image_size": 32, "patch_size": 8}
TEXTS = [f"a photo of a {shape} that is {colour}. What colour is it?" for colour in COLOURS for shape in SHAPES]


def _text(tokenizer, **settings):
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return SMALL | ids | {"vocab_size": len(tokenizer), "num_key_value_heads": 2} | settings


def _idefics3(transformers, folder):
    tokenizer = chat_tokenizer(TEXTS, ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"])
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=CHAT_TEMPLATE)
    config = transformers.Idefics3Config(
        text_config=_text(tokenizer, model_type="llama"), vision_config=VISION, image_token_id=3, pad_token_id=0
    )
    return transformers.Idefics3ForConditionalGeneration(config), processor


def _llava(transformers, folder):
    """Its template ends no reply, as LLaVA 1.5's does not."""
    tokenizer = chat_tokenizer(TEXTS, [])
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    template = CHAT_TEMPLATE.replace("<stop>", "")
    processor = transformers.LlavaProcessor(images, tokenizer, 8, "default", template, num_additional_image_tokens=1)
    config = transformers.LlavaConfig(
        text_config=_text(tokenizer, model_type="qwen2"),
        vision_config=VISION | {"model_type": "clip_vision_model"},
        image_token_index=3,
    )
    return transformers.LlavaForConditionalGeneration(config), processor


def _gemma3(transformers, folder):
    """An image's tokens see each other, and one layer sees a short window."""
    plain = chat_tokenizer(TEXTS, ["<soft>", "</image>"])
    names = {"boi_token": "<image>", "image_token": "<soft>", "eoi_token": "</image>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain.backend_tokenizer, **plain.special_tokens_map, extra_special_tokens=names
    )
    images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    processor = transformers.Gemma3Processor(images, tokenizer, chat_template=CHAT_TEMPLATE, image_seq_length=4)
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24, "head_dim": 8}
    config = transformers.Gemma3Config(
        text_config=_text(tokenizer, **layers),
        vision_config=VISION | {"vision_use_head": False},
        mm_tokens_per_image=4,
        boi_token_index=3,
        image_token_index=4,
        eoi_token_index=5,
    )
    return transformers.Gemma3ForConditionalGeneration(config), processor


def _mllama(transformers, folder):
    """It reads images by cross-attention, so nothing can be spliced in."""
    tokenizer = chat_tokenizer(TEXTS, ["<|image|>"])
    images = transformers.MllamaImageProcessorPil(size={"height": 32, "width": 32}, max_image_tiles=1)
    processor = transformers.MllamaProcessor(images, tokenizer, CHAT_TEMPLATE.replace("<image>", "<|image|>"))
    vision = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "attention_heads": 4}
    vision |= {"image_size": 32, "patch_size": 8, "num_global_layers": 1, "intermediate_layers_indices": [0]}
    vision |= {"vision_output_dim": 64, "max_num_tiles": 1, "supported_aspect_ratios": [[1, 1]]}
    config = transformers.MllamaConfig(
        text_config=_text(tokenizer, cross_attention_layers=[1]), vision_config=vision, image_token_index=4
    )
    return transformers.MllamaForConditionalGeneration(config), processor


VLMS = {"idefics3": _idefics3, "llava": _llava, "gemma3": _gemma3, "mllama": _mllama}


class Plain:
    """Transformers alone. A message is a role, and a list of texts and PIL images."""

    def __init__(self, folder, tiles=1):
        import transformers

        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder).eval()
        is_tiled = self.model.config.model_type == "idefics3"
        self.settings = {"do_image_splitting": tiles > 1} if is_tiled else {}

    def inputs(self, messages, ending=""):
        def content(part):
            return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}

        chat = [{"role": role, "content": list(map(content, parts))} for role, parts in messages]
        text = self.processor.apply_chat_template(chat, add_generation_prompt=True) + ending
        images = [part for _, parts in messages for part in parts if not isinstance(part, str)]
        given = {"images": [images], **self.settings} if images else {}
        return self.processor(text=[text], **given, add_special_tokens=False, return_tensors="pt")

    def losses(self, messages, reply):
        """Of the reply's tokens and its end, from logits at every place."""
        start = self.inputs(messages)["input_ids"].shape[1]
        inputs = self.inputs(messages, f" {reply}<stop>")
        logits = self.model(**inputs).logits[0, start - 1 : -1]
        return torch.nn.functional.cross_entropy(logits, inputs["input_ids"][0, start:], reduction="none")

    def generate(self, messages, most):
        inputs = self.inputs(messages)
        banned = [[self.model.config.image_token_id]]
        written = self.model.generate(**inputs, max_new_tokens=most, do_sample=False, bad_words_ids=banned)
        new = written[0, inputs["input_ids"].shape[1] :]
        return self.processor.decode(new, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()
