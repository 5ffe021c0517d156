"""Labelling, reviewing and training on one index."""

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np

from diptych.data.dataset import Skipped
from diptych.engine.run_folder import RunFolder
from diptych.errors import InputError
from diptych.indexing.browsing import Browser, EmbeddedImages
from diptych.indexing.columns import texts_by_key
from diptych.indexing.store import Hit, Index
from diptych.metrics.ranks import Embeddings, Indices
from diptych.models.base_encoder import BaseEncoder
from diptych.models.folder_kinds import DUAL_ENCODER
from diptych.workbench.history import Change
from diptych.workbench.jobs import Job, skipped_notes
from diptych.workbench.reviewing import Finding, Kind, Review, audit_index
from diptych.workbench.suggesting import Suggester, margins
from diptych.workbench.workspace import KEEP, LEAVE_OUT, Decision, Workspace

if TYPE_CHECKING:
    from diptych.models.encoder import Encoder

Show = Literal["useful", "suggested", "labelled"]
RELABEL = "relabel"
_CANDIDATES = 2000  # unlabelled images, from which the most useful are chosen
_SCORED = 20_000  # from which those of a class are


class Workbench:
    def __init__(self, workspace: Workspace, index: Index, browser: Browser, encoder: Any) -> None:
        self.workspace = workspace
        self.auditing = Job("The audit")
        self.training = Job("Training")
        self._index = index
        self._browser = browser
        self._encoder = encoder
        self._review_file = workspace.folder / "findings.json"
        self.review = Review.read(self._review_file)
        self._guard = threading.Lock()
        self._fitted: tuple[object, Suggester] | None = None

    def close(self) -> None:
        self.auditing.stop()
        self.training.stop()
        self.workspace.close()

    @property
    def can_train(self) -> bool:
        return bool(self._encoder.KIND == DUAL_ENCODER)

    def label(self, labels: Sequence[tuple[str, str | None]]) -> Change | None:
        """By their images' keys."""
        hits = self._hits([key for key, _ in labels])
        return self.workspace.label([(hits[key], label) for key, label in labels])

    def label_from(self, column: str) -> tuple[Change | None, int]:
        """The unlabelled images get their cell. With the number of those that have several, and so get none."""
        if column not in self._index.manifest.columns:
            raise InputError(f"The index has no column '{column[:80]}'.")
        done = self.workspace.labels().keys() | self.workspace.left_out()
        texts = {key: own for key, own in texts_by_key(self._index, column).items() if key not in done}
        labels = [(key, min(own)) for key, own in texts.items() if len(own) == 1]
        return self.label(labels), len(texts) - len(labels)

    def queue(
        self, show: Show, label: str | None, top: int, skipped: Collection[str], names: dict[str, Embeddings]
    ) -> list[str]:
        """The keys of the next images to look at. `names` are the classes' embeddings."""
        labels = self.workspace.labels()
        embedded = self._browser.embedded()
        passed = set(skipped)
        if show == "labelled":
            newest = (key for key, own in reversed(labels.items()) if label in (None, own))
            return [key for key in newest if key not in passed and key in embedded.places][:top]
        passed |= labels.keys() | self.workspace.left_out()
        is_open = np.ones(len(embedded.keys), bool)
        is_open[_places(embedded, passed)] = False
        places = np.flatnonzero(is_open)
        if not len(places):
            return []
        suggester = self._suggester(embedded, labels, names)
        if show == "useful":
            # Each round draws its own candidates, so that all of a large collection gets its turn.
            drawn = np.random.default_rng(len(passed)).permutation(places)[:_CANDIDATES]
            return [embedded.keys[place] for place in suggester.most_useful(drawn, top)]
        if label not in names:
            raise InputError("Choose a class.")
        scores = suggester.scores(places[:_SCORED])
        own = np.flatnonzero(scores.argmax(1) == list(names).index(label))
        return [embedded.keys[place] for place in places[own[np.argsort(-margins(scores[own]))[:top]]]]

    def suggestions(self, keys: Sequence[str], names: dict[str, Embeddings]) -> dict[str, str]:
        """It takes two classes to suggest one."""
        embedded = self._browser.embedded()
        known = [key for key in keys if key in embedded.places]
        if len(names) < 2 or not known:
            return {}
        scores = self._suggester(embedded, self.workspace.labels(), names).scores(_places(embedded, known))
        classes = list(names)
        return {key: classes[best] for key, best in zip(known, scores.argmax(1), strict=True)}

    def start_audit(self) -> None:
        def audit() -> list[str]:
            encoder = self._encoder if isinstance(self._encoder, BaseEncoder) else None
            review = audit_index(self._index, self.workspace.labels(), encoder)
            review.classes = self.workspace.classes()
            review.write(self._review_file)
            self.review = review
            return review.notes

        self.auditing.start(audit)

    def findings(self, kind: Kind) -> list[tuple[Finding, list[str | None]]]:
        """With what was decided on each image. Those whose images have left the index are left out."""
        findings = [finding for finding in (self.review.findings if self.review else ()) if finding.kind == kind]
        hits = {hit.key: hit for hit in self._browser.hits([i.id for finding in findings for i in finding.images])}
        present = [finding for finding in findings if all(image.id in hits for image in finding.images)]
        decisions = iter(self.workspace.decisions(kind, [hit for own in present for hit in _files_of(own, hits)]))
        return [(finding, [next(decisions) for _ in finding.images]) for finding in present]

    def decide(self, finding_id: str, decisions: Sequence[str]) -> Change | None:
        """One for each of the finding's images."""
        finding = next((own for own in (self.review.findings if self.review else ()) if own.id == finding_id), None)
        if finding is None:
            raise InputError("The last audit does not have this finding. Reload the page.")
        if len(decisions) != len(finding.images):
            raise InputError(f"Give one decision for each of the finding's {len(finding.images)} images.")
        if RELABEL in decisions and not finding.suggested:
            raise InputError("This finding suggests no label.")
        hits = _files_of(finding, self._hits([image.id for image in finding.images]))
        decided = [Decision(hit, finding.kind, decision) for hit, decision in zip(hits, decisions, strict=True)]
        return self.workspace.decide(decided, self._labels_after(finding, decided))

    def _labels_after(self, finding: Finding, decided: Sequence[Decision]) -> list[tuple[Hit, str]]:
        """What was labelled or left out since the audit stands."""
        labels = self.workspace.labels()
        done = labels.keys() | self.workspace.left_out()
        kept = [own.image for own in decided if own.decision == KEEP and own.image.key not in done]
        if finding.kind == "duplicates":
            dropped = {labels.get(own.image.key, "") for own in decided if own.decision == LEAVE_OUT} - {""}
            if kept and len(dropped) > 1:
                raise InputError(
                    f"These copies have different labels: {', '.join(sorted(dropped))}. Give them one first."
                )
            return [(image, label) for image in kept for label in dropped]
        if decided[0].decision != RELABEL:
            return [(image, finding.text) for image in kept if finding.kind == "label" and finding.text]
        assert self.review is not None
        if finding.suggested in set(self.review.classes) - set(self.workspace.classes()):
            raise InputError(f"The class '{finding.suggested}' has been renamed or removed. Audit again.")
        return [(decided[0].image, finding.suggested)]

    def start_training(self, on_model: Callable[[Path], None]) -> None:
        if not self.can_train:
            raise InputError("Training takes an index that a CLIP or SigLIP model has made, and that model in torch.")
        if len(set(self.workspace.labels().values())) < 2:
            raise InputError("Label images of at least two classes first.")

        def train() -> list[str]:
            from diptych.commands.served_classifier import train_on_embeddings

            replaced = self.workspace.follow(self._browser.hits)
            embedded = self._browser.embedded()
            labels = self.workspace.labels()
            stored = {key: embedded.embeddings[embedded.places[key]] for key in labels if key in embedded.places}
            runs = self._runs()
            out = self.workspace.folder / "runs" / str(1 + int(runs[-1].name) if runs else 1)
            is_int8 = self._index.manifest.arithmetic == "int8"
            result = train_on_embeddings(
                self.workspace.labels_file, out, cast("Encoder", self._encoder), stored, is_int8
            )
            on_model(out)
            changed = [Skipped(name, "it has changed since it was labelled") for name in replaced]
            skipped = [Skipped(**entry) for entry in result["skipped"]]
            return skipped_notes(changed or skipped)

        self.training.start(train)

    def last_run(self) -> tuple[Path, dict[str, Any]] | None:
        """The newest that has finished, with its result."""
        results = ((folder, RunFolder(folder).result()) for folder in reversed(self._runs()))
        return next(((folder, result) for folder, result in results if result is not None), None)

    def _runs(self) -> list[Path]:
        folders = (self.workspace.folder / "runs").glob("*")
        return sorted((path for path in folders if path.name.isdecimal()), key=lambda path: int(path.name))

    def _hits(self, keys: Sequence[str]) -> dict[str, Hit]:
        hits = {hit.key: hit for hit in self._browser.hits(keys)}
        if not hits.keys() >= set(keys):
            raise InputError("An image is no longer in the index, so nothing was changed. Reload the page.")
        return hits

    def _suggester(self, embedded: EmbeddedImages, labels: dict[str, str], names: dict[str, Embeddings]) -> Suggester:
        """Fitted again only when something has changed."""
        numbers = {name: number for number, name in enumerate(names)}
        known = {key: numbers[label] for key, label in labels.items() if key in embedded.places and label in numbers}
        with self._guard:
            if self._fitted is None or self._fitted[0] != (embedded, known, numbers):
                of_names = np.array(list(names.values()), np.float32).reshape(-1, embedded.embeddings.shape[1])
                examples = _places(embedded, known), np.array(list(known.values()), np.int64)
                self._fitted = (embedded, known, numbers), Suggester(embedded.embeddings, of_names, *examples)
            return self._fitted[1]


def _places(embedded: EmbeddedImages, keys: Collection[str]) -> Indices:
    return np.array([embedded.places[key] for key in keys if key in embedded.places], np.int64)


def _files_of(finding: Finding, hits: dict[str, Hit]) -> list[Hit]:
    """Copies share a key, and each is decided on under its own path."""
    return [replace(hits[image.id], image=image.image) for image in finding.images]
