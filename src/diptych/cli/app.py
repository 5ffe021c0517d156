"""The list of commands. A command's module is imported when it is called, so that `diptych --help` is quick."""

from typing import Literal

from cyclopts import App, Group, Parameter

import diptych
from diptych.methods import METHODS

# By group: each command's function in `cli/` (none if it has subcommands), and its summary.
_COMMANDS = {
    "Start": {
        "demo": ("training:demo", "Fine-tune SigLIP 2 on emoji in a few minutes, and show the gain."),
        "check": ("manage:check", "Show how a dataset is read, and list its unusable rows."),
        "audit": ("manage:audit", "Find duplicates, leaks, wrong labels and poor images, and write a cleaned table."),
        "doctor": ("manage:doctor", "Try every method on this machine's device, and measure its speed."),
    },
    "Train": {
        "train": ("", f"Train a model: {', '.join(name for name, entry in METHODS.items() if not entry.takes_model)}."),
        **{name: (f"training:{name}", entry.help) for name, entry in METHODS.items() if entry.takes_model},
        "tune": ("training:tune", "Search for a recipe's best hyperparameters."),
    },
    "Use": {
        "eval": (
            "inference:evaluate",
            "Score a model: recall on captions, accuracy on labels and answers, CIDEr of written captions.",
        ),
        "embed": ("inference:embed", "Write an embedding for each image or text."),
        "classify": ("inference:classify", "Pick a label for each image, or every label that fits."),
        "caption": ("inference:caption", "Write a caption for each image or video."),
        "ask": ("inference:ask", "Answer a question about an image, or every row of a table."),
        "chat": ("inference:chat", "Chat about images with a vision-language or a grounded model."),
        "index": ("inference:index", "Build a search index of images, with the columns of their table."),
        "search": ("inference:search", "Find images in an index, by a text or by an image."),
        "serve": ("inference:serve", "Browse, search and label images, and try models, on a web page with a JSON API."),
    },
    "Keep": {
        "export": ("manage:export", "Write a model for Transformers, open_clip or ONNX, and check the copy."),
        "push": ("manage:push", "Upload a model to the Hugging Face Hub."),
        "blend": ("manage:blend", "Interpolate a fine-tuned model's weights with its base's, to reduce forgetting."),
        "pack": ("manage:pack", "Write resized WebDataset shards, which load fast and can be streamed."),
        "cache": ("manage:cache", "Show or empty the feature cache."),
    },
}


def completion(shell: Literal["bash", "zsh", "fish", "powershell"], /) -> None:
    print(app.generate_completion(shell=shell))


def _build() -> App:
    root = App(
        name="diptych",
        help="Train, shrink and serve vision-language models on your own images and text.",
        version=diptych.__version__,
        help_format="plaintext",
        result_action="return_value",
        suppress_keyboard_interrupt=False,
        default_parameter=Parameter(negative_iterable=(), negative_none=()),
        group_parameters=Group("Parameters", sort_key=(2, 0)),  # after the common flags: see `flags.py`
        group_commands=Group("Diptych itself", sort_key=(0, len(_COMMANDS))),
    )
    for number, (title, commands) in enumerate(_COMMANDS.items()):
        group = Group(title, sort_key=(0, number))
        for place, (name, (function, summary)) in enumerate(commands.items()):
            if function:
                root.command(f"diptych.cli.{function}", name=name, help=summary, group=group, sort_key=place)
            else:
                root.command(App(name=name, help=summary, group=group, sort_key=place, group_commands="Methods"))
    for name, entry in METHODS.items():
        if not entry.takes_model:
            root["train"].command(f"diptych.cli.training:{name}", name=name, help=entry.help)
    root.command(completion, help="Print a script for your shell that completes commands and flags.")
    return root


app = _build()
