"""The fusion model's parts, against plain references and the properties that they must have."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog
from sklearn.metrics import roc_auc_score
from torch.nn import functional as F

import diptych
from diptych.data.dataset import Dataset, Sample
from diptych.data.media.images import ImageRef
from diptych.data.sampling.order import TokenBudget
from diptych.distributed import World
from diptych.engine.passes import Passes
from diptych.methods.fusion.adversarial import moved
from diptych.methods.fusion.batches import compute_losses
from diptych.methods.fusion.config import FusionOptions
from diptych.methods.fusion.evidence import pair_maps
from diptych.methods.fusion.pooling import grid_boxes, patches_in, pool_boxes
from diptych.methods.fusion.predicting import match_logits, pair_scores
from diptych.methods.fusion.reranking import score_shortlists, shortlists, with_logits
from diptych.methods.fusion.score_mixing import fitted_weight
from diptych.methods.fusion.sequences import pack
from diptych.methods.fusion.transport import transport_plan
from diptych.metrics.auroc import Auroc
from tests.cases import task_of
from tests.pictures import noise
from tests.runs import EXACT, gradients_of


def drafts_of(task, objective, rounds=1):
    rows = np.arange(len(task.batcher.dataset))
    batches = [task.batcher.batch(objective, rows, number, World()) for number in range(rounds)]
    return [draft for batch in batches for chunk in batch.chunks for draft in chunk.drafts]


def loss_and_gradients(task):
    passes = Passes(task.runtime, torch.amp.GradScaler(enabled=False))
    task.module.train().zero_grad()
    (loss,) = task.losses(task.batch(0, task.phases(1, 0)[0]), passes).terms.values()
    passes.backward(loss)
    return loss.detach(), gradients_of(task.module)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
@pytest.mark.parametrize("pooling", [None, "first", "words"])
def test_packed_sequences_equal_transformers_on_each_alone(family, pooling, cases, hf):
    task = task_of(cases, "choice", bert=hf[family], lock_words=False, pooling=pooling)
    ours, theirs = task.network, transformers.AutoModel.from_pretrained(hf[family]).eval()
    sequences = [one for draft in drafts_of(task, "choice")[:3] for one in draft.sequences]
    sequences = [replace(one, words=replace(one.words, types=0 * one.words.types)) for one in sequences]
    expected = []
    for one in sequences:
        alone, kind = pack([one]), theirs.embeddings.token_type_embeddings.weight[1]
        features = (alone.features - ours.regions.mean) / ours.regions.deviation
        regions = ours.regions.norm(ours.regions.features(features) + ours.regions.geometry(alone.geometry) + kind)
        hidden = theirs.encoder(torch.cat([theirs.embeddings(alone.words[:1]), regions[None]], dim=1)).last_hidden_state
        expected.append({"first": hidden[0, :1], "words": hidden[:, : len(one.words)].mean(1)}.get(pooling, hidden[0]))
    assert len({len(one) for one in sequences}) > 1
    weights = torch.randn(len(torch.cat(expected)), 32)
    (torch.cat(expected) * weights).sum().backward()
    through_regions = gradients_of(ours.regions) | {"mask": torch.zeros(12)}
    ours.zero_grad()
    found = ours(pack(sequences), bool(pooling))
    (found * weights).sum().backward()
    torch.testing.assert_close(found, torch.cat(expected), atol=2e-5, rtol=1e-4)
    torch.testing.assert_close(gradients_of(ours.regions), through_regions, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(ours.words.grad, theirs.embeddings.word_embeddings.weight.grad, atol=1e-4, rtol=1e-3)


def test_a_part_of_bert_is_taken_and_the_rest_learns_faster(cases, hf):
    task, theirs = (
        task_of(cases, "vqa", bert=hf["bert"], bert_layers=1, depth=2),
        transformers.AutoModel.from_pretrained(hf["bert"]),
    )
    network = task.network
    assert len(network.transformer.blocks) == 2 and not network.words.requires_grad
    torch.testing.assert_close(
        network.transformer.blocks[0].mlp.up.weight, theirs.encoder.layer[0].intermediate.dense.weight
    )
    rates = {name: task.parameter_rule(name, one).lr_share for name, one in network.named_parameters()}
    assert [rates[f"transformer.blocks.{number}.mlp.up.weight"] for number in (0, 1)] == [1, 10]
    assert (rates["positions"], rates["heads.answer.out.weight"]) == (1, 10)


def test_the_order_of_regions_and_a_masked_feature_change_nothing(cases):
    task = task_of(cases, "pretrain", objective="mrfr")
    network, sequence = task.network, next(one.sequence for one in drafts_of(task, "mrfr") if len(one.regions) == 4)
    regions, plain = sequence.regions, replace(sequence, masked=None)
    turned = replace(plain, regions=replace(regions, features=regions.features[::-1], boxes=regions.boxes[::-1]))
    torch.testing.assert_close(network(pack([turned]), True), network(pack([plain]), True))
    features = regions.features.copy()
    features[sequence.masked] += 9
    changed = replace(sequence, regions=replace(regions, features=features))
    assert torch.equal(network(pack([changed])), network(pack([sequence])))
    assert not torch.allclose(network(pack([replace(changed, masked=None)])), network(pack([plain])), atol=1e-2)


def test_masking_rates_hold(cases):
    task = task_of(cases, "pretrain", objective="mlm,itm,mrfr", word_mask=0.9, region_mask=0.01, mismatch_share=0.3)
    drafts, mask = drafts_of(task, "mlm", 12), task.network.config.words.mask_id
    ids, truths = np.concatenate(
        [(one.sequence.words.ids[one.picks["words"].places], one.picks["words"].truths) for one in drafts], 1
    )
    assert len(ids) / sum(one.sequence.words.is_ordinary.sum() for one in drafts) == pytest.approx(0.9, abs=0.02)
    assert (np.mean(ids == mask), np.mean(ids == truths)) == pytest.approx((0.8, 0.1), abs=0.02)
    assert all(len(one.sequence.masked) >= 1 for one in drafts_of(task, "mrfr"))
    swapped = drafts_of(task, "itm", 12)
    assert np.mean([one.labels == [0] for one in swapped]) == pytest.approx(0.3, abs=0.04)
    assert all((one.sequence.regions is one.regions) == one.labels[0] for one in swapped)


def test_co_masking_hides_a_word_in_both_languages(cases):
    task = task_of(cases, "pretrain", objective="tlm", co_masking="full", word_mask=1e-9)
    tokenizer = task.batcher.dataset.vocabulary.tokenizer
    for draft in drafts_of(task, "tlm"):
        english, german = draft.example.sample.details.text[1:], draft.example.sample.details.translation
        assert tuple(tokenizer.decode(draft.picks["words"].truths).split()) in zip(
            english, map(str.lower, german), strict=True
        )
        assert (draft.sequence.words.positions == 0).sum() == 2


def test_regions_are_named_in_the_language_of_their_caption(cases):
    task = task_of(cases, "pretrain", objective="vmlm", region_classes=cases / "classes.csv", region_mask=1)
    tokenizer = task.batcher.dataset.vocabulary.tokenizer
    for draft in drafts_of(task, "vmlm"):
        details = draft.example.sample.details
        names = details.text[1:] if details.language == "en" else details.translation
        assert draft.picks["regions"].truths[0] in tokenizer.pieces([names[0]])[0]


def test_objectives_follow_their_ratios_and_sources(cases):
    data = [cases / "pretrain.train.csv", cases / "match.train.csv"]
    task = task_of(cases, "pretrain", data=data, objective="itm:3,mlm:2@2,image-mrfr@1")
    steps = [task.order.at(step) for step in range(120)]
    assert Counter(name for name, _ in steps) == {"itm": 60, "mlm": 40, "image-mrfr": 20}
    assert min(rows.min() for name, rows in steps if name == "mlm") == 72


@pytest.mark.parametrize("task", ["choice", "pretrain"])
def test_real_batches_stay_within_the_budget(task, cases):
    made = task_of(cases, task, batch_tokens=200)
    batches = [made.batch(step, None)() for step in range(20)]
    assert 100 < max(sum(chunk.packed.sizes.sum() for chunk in batch.chunks) for batch in batches) <= 200


@given(st.lists(st.integers(1, 40), min_size=1, max_size=200), st.integers(120, 900))
def test_an_epoch_has_each_row_once_within_the_budget(lengths, budget):
    order = TokenBudget(np.array(lengths), budget, 0)
    batches = [order.rows_at(step) for step in range(order.steps_per_epoch, 2 * order.steps_per_epoch)]
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    assert all(0 < np.array(lengths)[rows].sum() <= budget for rows in batches)


def test_balanced_sampling_draws_the_classes_equally(cases, tmp_path):
    lines = (cases / "classify.train.csv").read_text().replace("images/", f"{cases}/images/").splitlines()
    (tmp_path / "uneven.csv").write_text(
        "\n".join(line for number, line in enumerate(lines) if "true" not in line or number < 12)
    )
    task = task_of(cases, "classify", data=tmp_path / "uneven.csv")
    labels = Counter(task.batcher.dataset.samples[row].label for step in range(10) for row in task.order.at(step)[1])
    assert task.options.balance and abs(labels["true"] - labels["false"]) <= 1


def test_the_transport_plan_is_near_the_exact_one():
    sizes, costs = [(5, 3), (2, 4)], 2 * torch.rand(2, 5, 4)
    rows, columns = (
        torch.arange(most) < torch.tensor(own)[:, None]
        for most, own in zip((5, 4), zip(*sizes, strict=True), strict=True)
    )
    for (m, n), own, plan in zip(sizes, costs, transport_plan(costs, rows, columns), strict=True):
        assert plan.min() >= 0 and plan[m:].sum() == plan[:, n:].sum() == 0
        np.testing.assert_allclose(plan.sum(1)[:m], 1 / m, atol=1e-5)
        np.testing.assert_allclose(plan.sum(0)[:n], 1 / n, atol=0.02)
        margins = np.concatenate([np.kron(np.eye(m), np.ones(n)), np.kron(np.ones(m), np.eye(n))])
        exact = linprog(own[:m, :n].flatten().numpy(), A_eq=margins, b_eq=[1 / m] * m + [1 / n] * n).fun
        assert (own * plan).sum().item() == pytest.approx(exact, abs=0.02)


def test_online_negatives_are_the_hardest_by_pair_by_pair_scores(cases):
    task = task_of(cases, "match", hard_negatives="online", hard_among=1000, hard_count=2, negatives=0, batch_size=2)
    material, arguments = task.batcher.dataset, (task.network, task.runtime, task.batcher.dataset)
    for draft in task.batch(0, None)().chunks[0].drafts:
        hardest = []
        for kind, rows in (("picture", material.image_rows), ("text", material.text_rows)):
            pairs = [(draft.row, row)[:: 1 if kind == "picture" else -1] for row in rows]
            scores = [
                match_logits(*arguments, [text], [image]).item()
                for text, image in pairs
                if not material.are_true(text, image)
            ]
            hardest += sorted(scores, reverse=True)[:2]
        chosen = task.network.head("rank", task.network(pack(draft.sequences[1:]), True))[:, 0]
        assert chosen.tolist() == pytest.approx(hardest, abs=1e-6)
    texts, images = np.array([0, 1, 30, 0]), np.array([5, 5, 9, 5])
    np.testing.assert_allclose(
        pair_scores(*arguments, texts, images), match_logits(*arguments, texts, images), atol=1e-6
    )


def test_one_adversarial_pass_gives_the_plain_gradient(cases):
    plain, once = (
        loss_and_gradients(task_of(cases, "vqa", **more)) for more in ({}, {"adversarial": "both", "adv_steps": 1})
    )
    torch.testing.assert_close(once, plain, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("mode", ["text", "image", "both", "alternating"])
def test_adversarial_training_equals_the_plain_recipe(mode, cases):
    task = task_of(cases, "vqa", adversarial=mode, adv_lr=0.5, adv_kl=30, batch_size=3)
    ours, network, (chunk,) = loss_and_gradients(task), task.network, task.batch(0, None)().chunks
    sizes, total = chunk.packed.sizes, 0
    shifts = [torch.zeros(sizes[:, side].sum(), width) for side, width in enumerate((32, 12))]
    groups = {"text": [[0]], "image": [[1]], "both": [[0, 1]], "alternating": [[0], [1]]}[mode]
    clean = compute_losses(network, "vqa", chunk)[0].outputs.log_softmax(1)
    for sides in groups * 3:
        moving = [shifts[side].requires_grad_() if side in sides else None for side in (0, 1)]
        (judged,) = compute_losses(network, "vqa", chunk, shifts=tuple(moving))
        noisy = judged.outputs.log_softmax(1)
        both_ways = sum(
            F.kl_div(*pair, log_target=True, reduction="batchmean") for pair in ((clean, noisy), (noisy, clean))
        )
        loss = (judged.losses.mean() + 30 * both_ways) / 3 / len(groups)
        for side in sides:
            by_row = torch.autograd.grad(loss, shifts[side], retain_graph=True)[0].split(sizes[:, side].tolist())
            shifts[side] = shifts[side].detach() + torch.cat([0.5 * one / one.norm() for one in by_row])
        total = total + loss
    network.zero_grad()
    total.backward()
    torch.testing.assert_close(ours, (total.detach(), gradients_of(network)), atol=2e-4, rtol=2e-3)


@pytest.mark.parametrize(("norm", "order"), [("l2", 2), ("linf", torch.inf)])
def test_a_move_has_the_norm_of_its_rate_and_respects_the_limit(norm, order):
    owners, gradient = torch.tensor([0, 0, 0, 1]), torch.randn(4, 5)
    for limit, expected in ((0, 0.3), (0.1, 0.1)):
        shift = moved(0 * gradient, gradient, owners, 2, FusionOptions(adv_norm=norm, adv_lr=0.3, adv_max=limit))
        assert [torch.linalg.vector_norm(own, order).item() for own in shift.split(3)] == pytest.approx([expected] * 2)


@given(st.integers(0, 999), st.integers(2, 4))
def test_auroc_equals_scikit_learns_with_ties_and_weights(seed, classes):
    random = np.random.default_rng(seed)
    chances, truths = random.integers(0, 4, (30, classes)) / 4, np.arange(30) % classes
    owners, weights = np.arange(30) // 3, random.integers(1, 4, (1, 10)).astype(float)
    each = [roc_auc_score(truths == one, chances[:, one], sample_weight=weights[0, owners]) for one in range(classes)]
    expected = each[1] if classes == 2 else np.mean(each)
    assert Auroc.of(chances, truths, owners).weighted_scores(weights)[0] == pytest.approx(100 * expected)


class FirstStage:
    def __init__(self, seed):
        self.embeddings = F.normalize(
            torch.randn(2, 30, 3, generator=torch.Generator().manual_seed(seed)), dim=2
        ).numpy()

    def embed_images(self, images):
        return self.embeddings[0, [int(one.key) for one in images]]

    def embed_texts(self, texts):
        return self.embeddings[1, list(map(int, texts))]


def numbered_pairs(links):
    return Dataset("pairs", [Sample(ImageRef(str(image), b"", str(image)), str(text)) for text, image in links])


@given(
    st.lists(st.tuples(st.integers(0, 29), st.integers(0, 14)), min_size=1, max_size=50),
    st.integers(0, 99),
    st.sampled_from(["full", "rerank"]),
)
def test_recall_equals_brute_force(links, seed, protocol):
    dataset, stage, (texts, images) = numbered_pairs(links), FirstStage(seed), np.array(links).T
    logits, cosines = (
        np.random.default_rng(seed).random((30, 30), np.float32),
        stage.embeddings[1] @ stage.embeddings[0].T,
    )
    lists = with_logits(
        shortlists(dataset, protocol, 4, stage), lambda rows, others: logits[texts[rows], images[others]], protocol
    )
    values = score_shortlists(dataset, lists, 2.0).values
    for way, step in (("text_to_image", 1), ("image_to_text", -1)):
        ranks = []
        for query in set((texts, images)[::step][0]):
            pairs = sorted(
                {(query, one)[::step] for one in (images, texts)[::step][0]}, key=lambda pair: -cosines[pair]
            )
            if protocol == "full":
                pairs.sort(key=lambda pair: -logits[pair])
            else:
                pairs[:4] = sorted(pairs[:4], key=lambda pair: -cosines[pair] - 2 * logits[pair])
            ranks.append(1 + [pair in links for pair in pairs].index(True))
        for depth in (1, 5, 10):
            assert values[f"{way}_r{depth}"] == pytest.approx(100 * np.mean(np.array(ranks) <= depth), abs=0.01)


def test_a_useless_reranker_gets_no_weight_and_quick_lists_one_true_image():
    dataset = numbered_pairs([(number, number) for number in range(30)])
    lists = shortlists(dataset, "rerank", 10, FirstStage(0))
    assert fitted_weight(with_logits(lists, lambda texts, images: (texts == images).astype(np.float32), "rerank")) > 0
    assert fitted_weight(with_logits(lists, lambda texts, images: (texts != images).astype(np.float32), "rerank")) == 0
    quick = shortlists(dataset, "quick", 4, None)[0]
    assert quick.candidates[28].tolist() == [28, 29, 0, 1] and quick.is_true.sum(1).tolist() == [1] * 30


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_a_box_is_pooled_from_its_own_patches(family, hf):
    encoder, image = diptych.load(hf[family], **EXACT), noise(0)
    assert patches_in(grid_boxes(2), 4).sum(1).tolist() == [16, 4, 4, 4, 4]
    assert patches_in(np.array([[0.26, 0.01, 0.3, 0.02]], np.float32), 4).nonzero().tolist() == [[0, 1]]
    together, alone = pool_boxes(encoder, [image, image], [grid_boxes(2), grid_boxes(2)[[0, 3]]])
    np.testing.assert_allclose(together[0], encoder.embed_images([image])[0], atol=1e-5)
    np.testing.assert_allclose(together[3], alone[1], atol=1e-5)
    assert not np.allclose(together[3], together[2], atol=1e-3)


@pytest.mark.parametrize("task", ["vqa", "classify"])
def test_evidence_is_the_encoders_own_view_of_each_row(task, cases, trained):
    encoder, table = diptych.load(trained["model"], **EXACT), cases / f"{task}.val.csv"
    made = task_of(cases, task, data=table, encoder=trained["model"], grid=2)
    network, material = made.network.eval(), made.batcher.dataset
    rows = list(map(material.plain, material.examples[:5], material.regions(range(5))))
    rows[1] = replace(
        rows[1],
        regions=replace(rows[1].regions, features=rows[1].regions.features[:2], boxes=rows[1].regions.boxes[:2]),
    )

    def logits(sequences):
        return network.head("answer" if task == "vqa" else "label", network(pack(sequences), True), pack(sequences))

    torch.testing.assert_close(logits(rows), torch.cat([logits([one]) for one in rows]), atol=1e-5, rtol=1e-4)
    if task == "classify":
        np.testing.assert_allclose(rows[0].meaning, encoder.embed_texts([material.samples[0].caption])[0], atol=1e-3)
        assert not torch.allclose(logits(rows[:1]), logits([replace(rows[0], meaning=rows[1].meaning)]))
    else:
        names = encoder.embed_texts([f"a photo of a {one}." for one in network.config.answers])
        fits = (
            (rows[0].regions.features - network.regions.mean.numpy()) @ names.T * encoder.model.log_scale.exp().item()
        )
        for parameter in network.answer_evidence.gate.parameters():
            parameter.data.zero_()
        added = logits(rows[:1]) - network.head("answer", network(pack(rows[:1]), True))
        shares = (np.exp(fits) / np.exp(fits).sum(1, keepdims=True)).mean(0)
        np.testing.assert_allclose(added[0].detach(), np.log(shares * len(names)) / 2, atol=5e-3)


def test_pair_maps_find_what_the_two_sides_share():
    torch.manual_seed(0)
    shared, turn = torch.randn(2100, 8), torch.linalg.qr(torch.randn(16, 16))[0]
    texts, images = (torch.cat([shared, 2 * torch.randn(2100, 8)], dim=1) + gap for gap in (3, -3))
    sides = torch.stack([texts, images @ turn])
    means, maps = pair_maps(sides[:, 100:], 2000)
    texts, images = torch.nn.functional.normalize((sides[:, :100] - means[:, None]) @ maps, dim=2)
    assert ((texts @ images.T).argmax(1) == torch.arange(100)).all()
    assert all(one.isfinite().all() for one in pair_maps(torch.ones(2, 1, 16), 1))


def test_a_matcher_starts_from_the_agreement_of_its_training_pairs(cases, trained):
    made = task_of(cases, "match", encoder=trained["model"])
    network, material = made.network.eval(), made.batcher.dataset
    rows = np.arange(len(material))

    def added(images):
        packed = pack(material.pairs(rows, images))
        return network.pair_evidence(packed.features, packed).mean()

    assert added(rows) > added(np.random.default_rng(0).permutation(rows)) + 1
