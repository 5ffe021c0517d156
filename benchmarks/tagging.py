"""The default multi-label scores, against the nouns of Flickr8k's captions. Prints Markdown.

A label counts as true if any of a photo's captions names it. Captions omit much, so the precision is a lower bound.
"""

import argparse
import re

import numpy as np

import diptych
from diptych.data.config import DataOptions
from diptych.data.reading import read_dataset
from diptych.models.config import SIGLIP

CHILD, DOG = "boys?|girls?|child|children|kids?|baby|toddler", "dogs?|puppy"
SPORTS = r"players?|rider|\w*(boarder|climber|surfer|skier|biker|cyclist)"
WORDS = {
    "person": f"m[ae]n|wom[ae]n|people|person|guy|lady|{SPORTS}|{CHILD}",
    "child": CHILD,
    "man": "m[ae]n|guy",
    "woman": "wom[ae]n|lady",
    "animal": f"{DOG}|horses?|birds?|animals?",
    "dog": DOG,
    "cat": "cats?",
    "water": "water|lake|river|ocean|pool|waves?|sea",
    "snow": r"snow\w*",
    "grass": r"grass\w*|lawn",
    "beach": "beach",
    "rock": "rocks?|rocky",
    "street": "street",
    "ball": r"\w*ball",
    "bicycle": "bikes?|bicycles?|cyclists?|biker",
    "pizza": "pizza",
    "elephant": "elephant",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", help="of photos with English captions")
    parser.add_argument("--model", default=SIGLIP)
    parser.add_argument("--pictures", type=int, default=250)
    arguments = parser.parse_args()
    dataset = read_dataset(arguments.table, DataOptions()).capped(arguments.pictures)
    said = [" ".join(row.caption for row in dataset.samples if row.key == one.key).lower() for one in dataset.images]
    true = np.array([[bool(re.search(rf"\b({words})\b", text)) for words in WORDS.values()] for text in said])
    scores = diptych.load(arguments.model).classify(dataset.images, list(WORDS), multi_label=True)
    given = np.array([[one[label] >= 0.5 for label in WORDS] for one in scores])
    print("|Label|Photos|Given|Right|\n|-|-|-|-|")
    for label, truths, answers in zip(WORDS, true.T, given.T, strict=True):
        print(f"|{label}|{truths.sum()}|{answers.sum()}|{(truths & answers).sum()}|")
    right = (true & given).sum()
    print(f"\nPrecision {100 * right / given.sum():.0f}, recall {100 * right / true.sum():.0f}")


if __name__ == "__main__":
    main()
