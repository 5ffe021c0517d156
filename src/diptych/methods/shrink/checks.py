"""What `diptych doctor` runs of this method."""

from diptych.training.trial import Trial, TrialInputs


def trials(inputs: TrialInputs) -> list[Trial]:
    options = {"model": inputs.encoder, "data": inputs.pairs}
    return [
        Trial("gates", {**options, "pick": "gates", "steps": 10}),
        Trial("one-shot, int8 and merging", {**options, "int8": True, "merge": True}, is_comparable=False),
    ]
