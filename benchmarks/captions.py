"""Caption quality on real data, through the command line. Prints Markdown.

Flickr8k's folder has train.csv, val.csv and test.csv, test.de.csv and test.zh.csv, and the tables parallel.en-de-fr.tsv
and parallel.en-zh.tsv. MSVD's has test.csv. The jobs share the feature cache in OUT/cache, so the first one's time
includes filling it. Flags that this script does not know go to `diptych train caption`.
"""

from pathlib import Path
from typing import Any

from measuring import cost_of, diptych, read_pairs, run_job, with_siglip, write_table

# The identifier takes some short Mandarin sentences for Wu or Cantonese, human references among them.
VARIETIES = {"zh": ["zh", "wuu", "yue"]}
ABLATIONS = {
    "defaults": (),
    "no-neighbours": ("--neighbours", 1),
    "no-concepts": ("--concepts", 0, "--noise", 0),
    "concepts-by-encoder": ("--concepts-by", "encoder", "--noise", 0),
    "no-projection": ("--gap", "none", "--concepts-by", "retrieval"),
    "noise": ("--noise", 1.5),
    "adamw": ("--optimizer", "adamw"),
    "adamw-no-concepts": ("--optimizer", "adamw", "--concepts", 0),
}


class Jobs:
    def __init__(self, folder: Path, out: Path, flags: list[str]) -> None:
        self.folder, self.out, self.flags = folder, out, flags

    def text(self) -> None:
        self._text_rows("text")

    def pairs(self) -> None:
        run = self._train("pairs", "train.csv", "--val", self.folder / "val.csv")
        self._row("Pairs", run, self._eval("pairs", "test.csv", "--no-clip-score"))

    def german(self) -> None:
        self._languages("de", "parallel.en-de-fr.tsv")

    def chinese(self) -> None:
        self._languages("zh", "parallel.en-zh.tsv")

    def ablation(self) -> None:
        for name, flags in ABLATIONS.items():
            self._text_rows(name, *flags)

    def video(self) -> None:
        """With the model of the `text` job."""
        for flags in (("--frames", 1), ("--frames", 8), ("--frames", 8, "--frames-as", "memory")):
            self._row(" ".join(map(str, flags)), None, self._eval("text", "test.csv", *flags))

    def _text_rows(self, name: str, *flags: object) -> None:
        """Every twelfth training photo joins the validation photos, which are too few to tell the parts apart."""
        self.out.mkdir(parents=True, exist_ok=True)
        pairs = read_pairs(self.folder / "train.csv")
        moved = set(list(dict.fromkeys(image for image, _ in pairs))[::12])
        for_val = [*read_pairs(self.folder / "val.csv"), *(pair for pair in pairs if pair[0] in moved)]
        columns = "image", "caption"
        val = write_table(self.out.resolve() / "val.csv", columns, for_val)
        corpus = write_table(val.with_name("corpus.csv"), columns, (pair for pair in pairs if pair[0] not in moved))
        run = self._train(name, corpus, "--text-only", "--holdout", 0, "--test", val, *flags)
        self._row(f"{name}, validation", run, run["after"])
        scoring = "--no-clip-score", "--precision", "int8" if "int8" in self.flags else "auto"
        self._row(f"{name}, validation, no consensus", None, self._eval(name, val, *scoring, "--no-consensus"))
        self._row(f"{name}, test", None, self._eval(name, "test.csv", *scoring))

    def _languages(self, scored: str, table: str) -> None:
        import py3langid  # an identifier that has never seen these tables, choosing among 97 languages

        run = self._train(scored, table, "--test", self.folder / f"test.{scored}.csv")
        self._row(f"{scored}, nearest sentence", run, run["before"])
        self._row(scored, run, run["after"])
        for language in run["languages"]:
            captions = diptych("caption", self.out / scored, self.folder / "test.csv", "--lang", language)["captions"]
            right = sum(py3langid.classify(one["text"])[0] in VARIETIES.get(language, [language]) for one in captions)
            print(f"Asked for {language}, {right:,} of {len(captions):,} captions are identified as that.", flush=True)

    def _train(self, name: str, table: str | Path, *flags: object) -> dict[str, Any]:
        return diptych(
            "train", "caption", self.folder / table, *with_siglip([*flags, *self.flags]), "--out", self.out / name
        )

    def _eval(self, name: str, table: str | Path, *flags: object) -> dict[str, Any]:
        return diptych("eval", self.out / name, self.folder / table, *flags)

    def _row(self, title: str, run: dict[str, Any] | None, scores: dict[str, Any]) -> None:
        cells = [
            f"{scores[name]:.1f}" if name in scores else "" for name in ("cider", "bleu4", "rouge_l", "clip_score")
        ]
        cost = cost_of(run) if run else ""
        print(f"|{title}|{'|'.join(cells)}|{cost}|", flush=True)


if __name__ == "__main__":
    run_job(Jobs, __doc__, "||CIDEr|BLEU-4|ROUGE-L|CLIPScore|Run|\n|-|-|-|-|-|-|")
