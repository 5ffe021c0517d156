"""What `diptych doctor` runs of this method."""

from diptych.training.trial import Trial, TrialInputs


def trials(inputs: TrialInputs) -> list[Trial]:
    return [Trial("labels", {"data": inputs.labels, "encoder": inputs.encoder}, is_comparable=False)]
