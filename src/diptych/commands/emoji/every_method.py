"""`diptych demo --all`: the other methods, on top of the fine-tuned model."""

from pathlib import Path
from typing import Any

from diptych import console
from diptych.commands.caption import caption
from diptych.commands.emoji.images import Emoji, first_of
from diptych.commands.emoji.texts import write_names, write_questions
from diptych.commands.index import index
from diptych.commands.loading import load
from diptych.commands.search import Searcher
from diptych.commands.train import shrink, train_caption, train_fusion, train_ground, train_vlm
from diptych.methods.fusion.model import Fusion
from diptych.shared.vlm.model import VisionLanguageModel

NAMES = 1000
_VLM_TEST_IMAGES = 30
_EXAMPLES = 3
SETTINGS: dict[str, dict[str, Any]] = {
    "small": {"keep": 0.75, "steps": 0, "calibration": 192},
    "questions": {"task": "vqa", "bert_layers": 2, "epochs": 10},
    "captioner": {"arch": "small", "epochs": 40, "neighbours": 1, "noise": 0.8},  # No name stands in for another.
    "vlm": {"max_encoded": 60, "epochs": 2},
    "chat": {"epochs": 2},
}


def run_every_method(
    model: Path, data: Path, out: Path, train: list[Emoji], test: list[Emoji], machine: dict[str, Any]
) -> dict[str, Any]:
    """Each job is an ordinary run in `out`, so the same command resumes them."""
    jobs: list[dict[str, Any]] = []
    shown = {emoji.name: data / emoji.image for emoji in test[:_EXAMPLES]}
    pairs = data / "train.csv"
    unseen = data / "test.csv"

    def run(title: str, name: str, command: Any, *arguments: Any, **options: Any) -> list[str]:
        """Returns the job's list of examples."""
        console.note(f"\n{title}")
        result = command(
            *arguments, **SETTINGS[name], **options, **machine, holdout=None if "val" in options else 0, out=out / name
        )
        jobs.append({"title": title, "result": result, "examples": []})
        return jobs[-1]["examples"]

    run("Shrinking it", "small", shrink, model, pairs, test=unseen)
    small = out / "small"  # The other methods use this as their frozen encoder, and share its cached features.

    questions = write_questions(data / "questions.csv", train)
    held_out = write_questions(data / "questions.test.csv", test)
    examples = run("Answering questions", "questions", train_fusion, questions, encoder=small, test=held_out)
    fusion = load(out / "questions", **machine)
    question = "What is its main colour?"
    assert isinstance(fusion, Fusion)
    for name, image in shown.items():
        examples.append(f"{name}: {question} {fusion.ask(image, question)[0][0]}")
    del fusion

    names = write_names(data / "names.csv", first_of("train", NAMES))
    title = "Captions in English and German, learned from names without their images"
    examples = run(title, "captioner", train_caption, names, encoder=small, val=unseen, pictures=pairs)
    written = [caption(out / "captioner", list(shown.values()), lang=lang, **machine) for lang in ("en", "de")]
    for name, english, german in zip(shown, *(result["captions"] for result in written), strict=True):
        examples.append(f"{name}: {english['text']} / {german['text']}")

    title = "Tuning a vision-language model on a few of the questions"
    examples = run(title, "vlm", train_vlm, questions, test=f"{held_out}:{_VLM_TEST_IMAGES}")
    vlm = load(out / "vlm", **machine)
    assert isinstance(vlm, VisionLanguageModel)
    answers = vlm.answers(list(shown.values()), [question] * len(shown))
    examples += (f"{name}: {question} {answer}" for name, (answer, _) in zip(shown, answers, strict=True))
    del vlm

    examples = run("Teaching the untuned one to show images", "chat", train_ground, pairs, encoder=small, test=unseen)
    console.note("\nIndexing the unseen emoji")
    indexes = {model: out / "tuned.index", small: out / "small.index", out / "chat": out / "chat.index"}
    for embedder, folder in indexes.items():
        index(embedder, unseen, out=folder, **machine)
    searcher = Searcher(indexes[out / "chat"], **machine)
    examples += (f"{name} -> {searcher.search(name, top=1)[0]['columns']['caption']}" for name in shown)
    return {
        "jobs": jobs,
        "serve": list(map(str, (*indexes.values(), out / "captioner", out / "questions", out / "vlm"))),
    }
