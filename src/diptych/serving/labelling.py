"""The routes that label, review and train. A server has them only if it was given a folder."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from fastapi import APIRouter, Query

from diptych import console
from diptych.errors import InputError
from diptych.metrics.ranks import Embeddings
from diptych.models.base_encoder import BaseEncoder
from diptych.serving import labelling_schemas as schemas
from diptych.serving.browsing import unscored
from diptych.serving.schemas import MOST_HITS, Body
from diptych.serving.service import Service, as_unicode
from diptych.workbench.bench import Workbench
from diptych.workbench.history import Change
from diptych.workbench.reviewing import KINDS, Kind
from diptych.workbench.workspace import Workspace

if TYPE_CHECKING:
    from diptych.models.encoder import Encoder

_SHOWN_OF_A_RESULT = ("verdict", "outcome", "before", "after", "notes", "per_class", "confusion", "skipped_rows")


class Labelling:
    """On the first index that the server was given."""

    def __init__(self, service: Service, folder: Path) -> None:
        self._service = service
        self.served = next(iter(service.registry.indexes.values()))
        self.bench = Workbench(Workspace(folder), self.served.store, self.served.browser, self.served.embedder.model)
        self._names: dict[str, Embeddings] = {}
        if self.bench.can_train and (run := self.bench.last_run()) is not None:
            try:
                self.serve_classifier(run[0])
            except InputError as error:
                console.warn(f"The last classifier is not served: {error}")

    def serve_classifier(self, folder: Path) -> None:
        from diptych.commands.served_classifier import open_beside

        self._service.registry.set_trained(folder, open_beside(folder, cast("Encoder", self.served.embedder.model)))

    def state(self) -> dict[str, Any]:
        workspace = self.bench.workspace
        counts = Counter(workspace.labels().values())
        return {
            "folder": as_unicode(str(workspace.folder)),
            "classes": [(name, counts[name]) for name in workspace.classes()],
            "last_change": workspace.last_change(),
            "can_train": self.bench.can_train,
            "training": self.bench.training.progress,
            "auditing": self.bench.auditing.progress,
        }

    async def changed(self, change: Change | None, *notes: str) -> schemas.Changed:
        state = await self._service.read(self.state)
        return schemas.Changed.model_validate(state | {"change": change, "notes": notes})

    async def names(self) -> dict[str, Embeddings]:
        """The embeddings of the classes' names, of which each is embedded once."""
        classes = await self._service.read(self.bench.workspace.classes)
        model = self.served.embedder.model
        templates = model.templates if isinstance(model, BaseEncoder) else ["{}"]
        if new := [name for name in classes if name not in self._names]:
            embeddings, _ = await self._service.embed_classes(self.served.embedder, new, templates)
            self._names |= dict(zip(new, embeddings, strict=True))
        return {name: self._names[name] for name in classes}

    def cards(self, request: schemas.QueueRequest, names: dict[str, Embeddings]) -> schemas.Queue:
        keys = request.ids
        if keys is None:
            keys = self.bench.queue(request.show, request.label, request.top, request.skip, names)
        labels = self.bench.workspace.labels()
        suggestions = self.bench.suggestions(keys, names)
        hits = {hit["id"]: hit for hit in unscored(self.served.browser.hits(keys))}
        left_out = self.bench.workspace.left_out() - labels.keys()
        cards = [
            schemas.Card(**hit, label=labels.get(key), suggested=suggestions.get(key), is_left_out=key in left_out)
            for key, hit in hits.items()
        ]
        return schemas.Queue(hits=cards)

    def findings(self, kind: Kind, decided: bool, offset: int, top: int) -> schemas.Findings:
        review = self.bench.review
        by_kind = {own: self.bench.findings(own) for own in KINDS}
        counts = {own: (sum(None in made for _, made in found), len(found)) for own, found in by_kind.items()}
        shown = [(finding, made) for finding, made in by_kind[kind] if (None not in made) == decided]
        findings = [finding.model_dump() | {"decisions": made} for finding, made in shown[offset : offset + top]]
        return schemas.Findings(
            is_audited=review is not None,
            counts=counts,
            findings=as_unicode(findings),
            not_checked=review.not_checked if review else {},
        )

    def run(self) -> schemas.Run:
        if (run := self.bench.last_run()) is None:
            return schemas.Run(folder=None, result=None)
        folder, result = run
        shown = {key: result.get(key) for key in _SHOWN_OF_A_RESULT}
        return schemas.Run.model_validate(as_unicode({"folder": str(folder), "result": shown}))


def labelling_routes(service: Service, labelling: Labelling) -> APIRouter:
    router = APIRouter()
    bench = labelling.bench
    workspace = bench.workspace

    @router.get("/labels")
    async def state() -> schemas.State:
        """The classes, the last change, and the progress of an audit or a training run."""
        return schemas.State.model_validate(await service.read(labelling.state))

    @router.post("/labels")
    async def label(request: schemas.LabelRequest) -> schemas.Changed:
        """Label images. The answer comes when the labels are on disk."""
        return await labelling.changed(await service.read(bench.label, list(request.labels.items())))

    @router.post("/labels/import")
    async def import_labels(request: schemas.ImportRequest) -> schemas.Changed:
        """Give each unlabelled image its cell in a column of the index."""
        change, several = await service.read(bench.label_from, request.column)
        notes = [f"Left unlabelled: {console.counted(several, 'image')} with several values."] if several else []
        return await labelling.changed(change, *notes)

    @router.post("/labels/queue")
    async def queue(request: schemas.QueueRequest) -> schemas.Queue:
        """The next images to label, each with its label and a suggested one."""
        return await service.read(labelling.cards, request, await labelling.names())

    @router.post("/classes")
    async def add_classes(request: schemas.ClassesRequest) -> schemas.Changed:
        """Make classes."""
        return await labelling.changed(await service.read(workspace.add_classes, request.names))

    @router.post("/classes/rename")
    async def rename_class(request: schemas.RenameRequest) -> schemas.Changed:
        """Rename a class, join it with another, or remove it."""
        return await labelling.changed(await service.read(workspace.rename_class, request.name, request.to))

    @router.post("/undo")
    async def undo(request: schemas.UndoRequest) -> schemas.Undone:
        """Undo a change of labels, classes or decisions. What has been changed again since then stays."""
        undone = await service.read(workspace.undo, request.change)
        stayed = undone.stayed
        notes = [f"Not undone: {console.counted(stayed, 'row')} that changed again since."] if stayed else []
        changed = await labelling.changed(None, *notes)
        return schemas.Undone(**dict(changed), ids=undone.images[:MOST_HITS])

    @router.post("/audit")
    async def audit(_: Body) -> schemas.Changed:
        """Start an audit of the index, with the labels as they are now."""
        bench.start_audit()
        return await labelling.changed(None)

    @router.get("/findings")
    async def findings(
        kind: Kind = "duplicates",
        decided: bool = False,
        offset: Annotated[int, Query(ge=0)] = 0,
        top: Annotated[int, Query(ge=1, le=MOST_HITS)] = 20,
    ) -> schemas.Findings:
        """The last audit's findings of one kind, the likeliest first."""
        return await service.read(labelling.findings, kind, decided, offset, top)

    @router.post("/decisions")
    async def decide(request: schemas.DecisionRequest) -> schemas.Changed:
        """Decide on a finding. No image file is touched."""
        return await labelling.changed(await service.read(bench.decide, request.finding, request.decisions))

    @router.post("/train")
    async def train(_: Body) -> schemas.Changed:
        """Start `train classifier` on the labels and the index's embeddings."""
        await service.read(bench.start_training, labelling.serve_classifier)
        return await labelling.changed(None)

    @router.get("/train")
    async def last_run() -> schemas.Run:
        """The newest classifier's verdict and confusion matrix."""
        return await service.read(labelling.run)

    return router
