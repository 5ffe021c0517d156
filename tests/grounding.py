"""Small grounding runs, and a step computed the plain way."""

import tempfile
from contextlib import suppress
from unittest import mock

import torch
from torch.nn import functional as F

import diptych
from diptych.engine.loop import Loop
from diptych.engine.passes import Passes
from tests.runs import EXACT, gradients_of

MAPPER = {"mapper_width": 16, "mapper_depth": 1, "mapper_heads": 2, "img_tokens": 3}


def ground(shapes, out, **options):
    usual = EXACT | {"data": shapes / "train.csv", "val": shapes / "val.csv", "steps": 4, "batch_size": 12}
    return diptych.train_ground(out=out, **{name: one for name, one in (usual | options).items() if one is not None})


def task_of(shapes, **options):
    stopping = mock.patch.object(Loop, "run", autospec=True, side_effect=SystemExit)
    with stopping as run, suppress(SystemExit), tempfile.TemporaryDirectory() as out:
        ground(shapes, out, **{"val": None, "holdout": 0} | options)
    return run.call_args.args[0].task


def step_of(task):
    passes = Passes(task.runtime, torch.amp.GradScaler(enabled=False))
    task.module.train().zero_grad()
    terms = task.losses(task.batch(0, None), passes).terms
    passes.backward(sum(terms.values()))
    return {name: term.detach() for name, term in terms.items()}, gradients_of(task.module)


def three_passes(task, rows, encoder, size):
    """As the paper has it: live vision, each sequence alone, all IMG tokens, and logits at every place."""
    network, lm, config = task.network, task.script.lm, task.network.config
    network.zero_grad()
    start, (prompt,), img = lm.words.start, lm.words.ids([config.prompt]), lm.size
    embeddings = torch.from_numpy(encoder.embed_images([row.image for row in rows])).half().float()
    embeddings = F.normalize(embeddings, dim=1)
    prefixes = network.inputs(embeddings)[config.img_tokens :].view(len(rows), config.visual_tokens, -1)
    groups = [range(first, min(first + size, len(rows))) for first in range(0, len(rows), size)]

    def run(pieces):
        """Of trained inputs, or word ids; each with its labels."""
        inputs = [
            lm.embed(torch.tensor(one, dtype=torch.long)) if isinstance(one, list) else one * lm.input_scale
            for one, _ in pieces
        ]
        hidden = lm.model.base_model(inputs_embeds=torch.cat(inputs)[None]).last_hidden_state[0]
        labels = torch.tensor([label for _, own in pieces for label in own])
        losses = F.cross_entropy(lm.logits(hidden, network.table("outputs"))[:-1], labels[1:], reduction="none")
        return losses[labels[1:] >= 0], hidden

    def text_pass():
        losses, states = [], []
        for group in groups:
            pieces, ends = [(start, [-100] * len(start))], []
            for number in group:
                (ids,) = lm.words.ids([rows[number].caption])
                pieces += [(ids, ids), (network.table("inputs"), [img] + [-100] * (config.img_tokens - 1))]
                ends.append(sum(len(own) for _, own in pieces))
            own, hidden = run(pieces)
            losses.append(own)
            states += [hidden[end - config.img_tokens : end] for end in ends]
        return torch.cat(losses).mean(), torch.stack(states)

    captions = []
    for group in groups:
        pieces = []
        for number in group:
            (ids,), first = lm.words.ids([" " * bool(prompt) + rows[number].caption]), number == group[0]
            pieces += [(prefixes[number], [-100 if first else img] + [-100] * (config.visual_tokens - 1))]
            pieces += [(start * first, start * first), (prompt, [-100] * len(prompt)), (ids, ids)]
        captions.append(run([*pieces, ([0], [img])])[0])
    (first, states), (second, again) = text_pass(), text_pass()
    logits = network.log_scale.exp() * network.image_embeddings(embeddings) @ network.queries(states).T
    diagonal, targets = torch.arange(len(rows)), task.target.of([row.caption for row in rows])
    terms = {
        "caption": torch.cat(captions).mean(),
        "img_token": (first + second) / 2,
        "retrieval": (F.cross_entropy(logits, diagonal) + F.cross_entropy(logits.T, diagonal)) / 2,
        "generation": (network.conditions(again) - targets).square().sum(2).sqrt().mean(),
    }
    sum(terms.values()).backward()
    return {name: term.detach() for name, term in terms.items()}, gradients_of(network)
