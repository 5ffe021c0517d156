"""The registry of methods, which feeds the command line, `tune`, `load`, `eval`, `doctor` and the option pages.

Imports no torch.
"""

from diptych.training.entry import MethodEntry

_ENTRIES = (
    MethodEntry(
        "clip", "dual_encoder", "a dual encoder", "Fine-tune or train an image-text embedding model (CLIP, SigLIP)."
    ),
    MethodEntry(
        "classifier",
        "classifier",
        "a classifier",
        "Sort images into your own classes, from one example of each or from a million.",
        data_help="Labelled images: class folders, tables or shards.",
        opens_as="dual_encoder",
    ),
    MethodEntry(
        "shrink",
        "dual_encoder",
        "a dual encoder",
        "Make an embedding model smaller and faster, and measure what that costs.",
        takes_model=True,
    ),
    MethodEntry(
        "vlm",
        "vlm",
        "a vision-language model",
        "Tune a pretrained vision-language model on questions, captions, conversations or fields.",
        data_help="Training data: images with captions, questions and answers, conversations, labels or --fields.",
    ),
    MethodEntry(
        "caption",
        "captioner",
        "a caption model",
        "Train a captioner for images and videos, from text alone or from pairs.",
        data_help="Training data: a text file with a sentence on each line, a table of languages, or image-text pairs.",
    ),
    MethodEntry(
        "fusion",
        "fusion",
        "a fusion model",
        "Train a model that reads an image and a text together, to answer, choose, classify or rerank.",
        data_help="Training data: tables, the files of VQA, VCR or Hateful Memes, or UNITER's text stores.",
    ),
    MethodEntry(
        "ground",
        "grounded",
        "a grounded model",
        "Teach a frozen language model to read images, and to reply with retrieved or generated ones.",
    ),
)
METHODS = {entry.name: entry for entry in _ENTRIES}
