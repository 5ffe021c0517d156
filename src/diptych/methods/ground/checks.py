"""What `diptych doctor` runs of this method."""

from diptych.training.trial import Trial, TrialInputs


def trials(inputs: TrialInputs) -> list[Trial]:
    return [Trial("pairs", {"data": inputs.pairs, "encoder": inputs.encoder, "lm": inputs.language_model})]
