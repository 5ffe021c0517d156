"""What `diptych doctor` runs of this method."""

from diptych.training.trial import Trial, TrialInputs


def trials(inputs: TrialInputs) -> list[Trial]:
    return [
        Trial("questions", {"data": inputs.questions, "from_": inputs.vlm, "tiles": 1}),
        Trial("captions, all weights", {"data": inputs.pairs, "from_": inputs.vlm, "tiles": 1, "train": "all"}),
    ]
