"""The files that the servers of VQA, VCR and Hateful Memes take. Rows keep the order of the questions."""

from collections.abc import Mapping, Sequence

from diptych.data.details import Details

SUFFIXES = {"vqa": ".json", "vcr": ".csv", "memes": ".csv"}


def submitted(
    details: Details, answer: str, chances: Sequence[float], rationales: Mapping[int, Sequence[float]]
) -> dict[str, object]:
    if details.layout == "vqa":
        return {"question_id": int(details.id) if details.id.isdecimal() else details.id, "answer": answer}
    if details.layout == "memes":
        return {"id": details.id, "proba": chances[1], "label": int(chances[1] > 0.5)}
    return {
        "annot_id": details.id,
        **{f"answer_{choice}": chance for choice, chance in enumerate(chances)},
        **{
            f"rationale_conditioned_on_a{choice}_{reason}": chance
            for choice, rationale_chances in rationales.items()
            for reason, chance in enumerate(rationale_chances)
        },
    }
