"""The list of commands. Each one's module is imported when it is called, so that `diptych --help` is quick."""

from typing import Literal

from cyclopts import App, Group, Parameter

import diptych

_COMMANDS = {
    "Start": {
        "demo": ("training:demo", "Fine-tune SigLIP 2 on emoji in a few minutes, and show the gain."),
        "check": ("manage:check", "Show how the data is read, and name what is unusable."),
        "doctor": ("manage:doctor", "Try every method on this machine's device, and measure its speed."),
    },
    "Train": {
        "train": ("", "Train a model: clip, caption, fusion or ground."),
        "shrink": ("training:shrink", "Make a model smaller and faster, and measure what that costs."),
        "tune": ("training:tune", "Search for a recipe's best settings."),
    },
    "Use": {
        "eval": (
            "inference:evaluate",
            "Score a model: recall on captions, accuracy on labels and answers, CIDEr of written captions.",
        ),
        "embed": ("inference:embed", "Write a vector for each picture or text."),
        "classify": ("inference:classify", "Pick a label for each picture, or every label that fits."),
        "caption": ("inference:caption", "Write a caption for each picture or video."),
        "ask": ("inference:ask", "Answer a question about a picture, or every row of a table."),
        "chat": ("inference:chat", "Talk with a grounded model, in texts and pictures."),
        "index": ("inference:index", "Make pictures searchable, with the columns of their table."),
        "search": ("inference:search", "Find pictures in an index, by a text or by a picture."),
        "serve": ("inference:serve", "Show models and indexes on a web page, with a JSON API."),
    },
    "Keep": {
        "export": ("manage:export", "Write a model for Transformers, open_clip or ONNX, and check the copy."),
        "push": ("manage:push", "Upload a model to the Hugging Face Hub."),
        "blend": ("manage:blend", "Mix a fine-tuned model with its base, to undo some forgetting."),
        "pack": ("manage:pack", "Write resized WebDataset shards, which load fast and can be streamed."),
        "cache": ("manage:cache", "Show or empty the feature cache."),
    },
}
_METHODS = {
    "clip": "Train or fine-tune CLIP or SigLIP, and measure whether it helped.",
    "caption": "Train a captioner for pictures and videos, from text alone or from pairs.",
    "fusion": "Train a model that reads a picture and a text together: to answer, choose, classify or rerank.",
    "ground": "Teach a frozen language model to read pictures, and to answer with found or generated ones.",
}


def completion(shell: Literal["bash", "zsh", "fish", "powershell"], /) -> None:
    print(app.generate_completion(shell=shell))


def _build() -> App:
    root = App(
        name="diptych",
        help="Train, shrink and serve vision-language models on your own pictures and text.",
        version=diptych.__version__,
        help_format="plaintext",
        result_action="return_value",
        suppress_keyboard_interrupt=False,
        default_parameter=Parameter(negative_iterable=(), negative_none=()),
        group_commands=Group("Diptych itself", sort_key=(0, len(_COMMANDS))),
    )
    for number, (title, commands) in enumerate(_COMMANDS.items()):
        group = Group(title, sort_key=(0, number))
        for place, (name, (home, summary)) in enumerate(commands.items()):
            if home:
                root.command(f"diptych.cli.{home}", name=name, help=summary, group=group, sort_key=place)
            else:
                root.command(App(name=name, help=summary, group=group, sort_key=place, group_commands="Methods"))
    for name, summary in _METHODS.items():
        root["train"].command(f"diptych.cli.training:train_{name}", name=name, help=summary)
    root.command(completion, help="Print a script for your shell that completes commands and flags.")
    return root


app = _build()
