"""What `diptych doctor` runs of this method."""

from diptych.training.trial import Trial, TrialInputs


def trials(inputs: TrialInputs) -> list[Trial]:
    model = {"encoder": inputs.encoder, "arch": "tiny"}
    return [
        Trial("questions", model | {"data": inputs.questions, "task": "vqa"}),
        Trial("matching", model | {"data": inputs.pairs, "task": "match", "dropout": 0.1}, is_comparable=False),
    ]
