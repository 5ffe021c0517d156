"""What `diptych doctor` runs of this method."""

from diptych.training.trial import Trial, TrialInputs


def trials(inputs: TrialInputs) -> list[Trial]:
    common = {"data": inputs.pairs, "encoder": inputs.encoder}
    return [Trial("text-only", common | {"lm": inputs.language_model}), Trial("sighted", common | {"lm": inputs.vlm})]
