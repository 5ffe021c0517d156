"""What `diptych doctor` runs of this method."""

from diptych.training.trial import Trial, TrialInputs


def trials(inputs: TrialInputs) -> list[Trial]:
    from_scratch = {"data": inputs.pairs, "arch": "tiny"}
    return [
        Trial("masked", from_scratch | {"mask": 0.5}),
        Trial("LoRA and sigmoid loss", {"data": inputs.pairs, "from_": inputs.encoder, "lora": 4, "loss": "sigmoid"}),
        Trial("dropout", from_scratch | {"dropout": 0.1}, is_comparable=False),
    ]
