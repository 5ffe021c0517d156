"""The scores' names for people, in the order in which they are shown."""

from collections.abc import Mapping

TITLES = {
    "mean_r1": "Mean R@1",
    "mean_recall": "Mean recall",
    "text_to_image_r1": "Text to image R@1",
    "text_to_image_r5": "Text to image R@5",
    "text_to_image_r10": "Text to image R@10",
    "text_to_image_mean_rank": "Text to image mean rank",
    "text_to_image_median_rank": "Text to image median rank",
    "image_to_text_r1": "Image to text R@1",
    "image_to_text_r5": "Image to text R@5",
    "image_to_text_r10": "Image to text R@10",
    "image_to_text_mean_rank": "Image to text mean rank",
    "image_to_text_median_rank": "Image to text median rank",
    "f1": "F1 of each image",
    "top1": "Top-1 accuracy",
    "top5": "Top-5 accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "calibration_error": "Calibration error",
    "rejected": "Given no label",
    "teacher_cosine": "Cosine to teacher",
    "cider": "CIDEr",
    "cider_without_images": "CIDEr without images",
    **{f"bleu{order}": f"BLEU-{order}" for order in (1, 2, 3, 4)},
    "rouge_l": "ROUGE-L",
    "clip_score": "CLIPScore",
    "token_accuracy": "Token accuracy",
    "caption_loss": "Caption loss",
    "target_r1": "Own target found",
    "generation_loss": "Generation loss",
    "painted_cosine": "Generated to real, cosine",
    "mean_score": "Mean score",
    "word_f1": "Word F1",
    "word_f1_without_images": "Word F1 without images",
    "accuracy": "Accuracy",
    "accuracy_without_images": "Without the images",
    "valid_json": "Valid JSON",
    "rationale_accuracy": "Rationale accuracy",
    "joint_accuracy": "Both right",
    "auroc": "AUROC",
    "cosine": "Cosine",
    "distance": "Distance",
    "matched_distance": "Matched distance",
    "mismatched_distance": "Mismatched distance",
    "loss": "Loss",
}

_FOOTPRINT = {  # with the unit that each is shown in
    "parameters": ("Parameters (millions)", 1e6),
    "image_parameters": ("In the image tower", 1e6),
    "text_parameters": ("In the text tower", 1e6),
    "bytes": ("Weights (MB)", 1e6),
    "image_flops": ("GFLOP for an image", 1e9),
    "text_flops": ("GFLOP for a text", 1e9),
    "image_latency_ms": ("One image (ms)", 1),
    "text_latency_ms": ("One text (ms)", 1),
    "images_per_second": ("Images a second", 1),
    "texts_per_second": ("Texts a second", 1),
}


def titled(values: Mapping[str, object]) -> dict[str, str]:
    """The titles of the scores among `values`. One that is named `part/score`, such as `de/mean_r1`, comes later."""
    parts = dict.fromkeys(name.rpartition("/")[0] for name in values if "/" in name)
    titles = TITLES | {f"{part}/{name}": f"{part}: {title}" for part in parts for name, title in TITLES.items()}
    return {name: title for name, title in titles.items() if name in values}


def is_lower_better(name: str) -> bool:
    return name.endswith(("loss", "_rank", "_error", "rejected")) or name.rpartition("/")[2] in (
        "distance",
        "matched_distance",
    )


def in_a_sentence(title: str) -> str:
    return title if title[1].isupper() else title[0].lower() + title[1:]


def scored_items(values: Mapping[str, float]) -> tuple[int, str]:
    """How many things were scored, and what one is called."""
    if "images" in values:
        return int(values["images"]), "image"
    return int(values["sentences"]), "sentence"


def footprint_rows(footprints: dict[str, dict[str, float]]) -> list[list[str]]:
    """A title, a cell for each model, and the last one's ratio to the first."""

    def shown(value: float) -> str:
        return f"{value:,.1f}" if value >= 10 else f"{value:.3g}"

    models = list(footprints.values())
    if not models:
        return []
    rows = []
    for name, (title, unit) in _FOOTPRINT.items():
        cells = [shown(model[name] / unit) if name in model else "" for model in models]
        rows.append([title, *cells, f"{models[-1][name] / models[0][name]:.2f}×"])
    return rows
