"""Data for fusion models about the coloured shapes, in our tables and in the benchmarks' own formats."""

import io
import json
import shutil
import tempfile
from contextlib import suppress
from unittest import mock

import numpy as np

import diptych
from diptych.engine.loop import Loop
from tests.pictures import COLOURS, SHAPES, write_table
from tests.runs import EXACT

NAMES = [*COLOURS, *SHAPES]
GERMAN = dict(zip(NAMES, "rot grün blau gelb schwarz lila Scheibe Balken".split(), strict=True))


def images_of(folder, part):
    """Each as its path in a table, its colour and its shape."""
    return [(f"images/{file.name}", *file.name.split("-")[1:3]) for file in sorted(folder.glob(f"images/{part}-*"))]


def regions_of(colour, shape, random):
    """From two to four, which all show both traits. Their classes alternate between them."""
    count = int(random.integers(2, 5))
    features = 0.05 * random.standard_normal((count, 12))
    features[:, [NAMES.index(colour), NAMES.index(shape)]] += 1
    corners = np.sort(random.random((count, 2, 2)), axis=1).reshape(count, 4)
    classes = np.full((count, 1 + len(NAMES)), 0.1 / len(NAMES))
    classes[np.arange(count), [1 + NAMES.index((colour, shape)[row % 2]) for row in range(count)]] = 0.9
    boxes = np.concatenate([corners, corners[:, 2:] - corners[:, :2]], axis=1)
    arrays = {"features": features, "norm_bb": boxes, "conf": np.linspace(0.9, 0.1, count), "soft_labels": classes}
    return {name: array.astype(np.float16) for name, array in arrays.items()}


def write_cases(folder, shapes):
    random, colours = np.random.default_rng(0), list(COLOURS)
    shutil.copytree(shapes / "images", folder / "images")
    (folder / "regions").mkdir()
    for colour in colours:
        nodes = np.eye(6)[[colours.index(colour)] * 3] + 0.01 * random.random((3, 6))
        np.savez(folder / f"{colour}.npz", nodes=nodes, adjacency=np.full((3, 3), 1 / 3))
    write_table(folder / "classes.csv", GERMAN.items(), ("en", "de"))
    for part in ("train", "val", "test"):
        tables = {task: [] for task in ("vqa", "choice", "classify", "match", "pretrain")}
        for number, (image, colour, shape) in enumerate(images_of(folder, part)):
            np.savez(folder / "regions" / f"{image[7:-4]}.npz", **regions_of(colour, shape, random))
            wrong = colours[(colours.index(colour) + 1 + number % 5) % 6]
            tables["vqa"] += [(image, "what colour is that", colour), (image, "a disc or a bar", shape)]
            tables["choice"].append((image, "that is a", *SHAPES[:: 1 if number % 2 else -1], shape))
            tables["classify"] += [(image, f"a {one}", "true" if one == shape else "false") for one in SHAPES]
            tables["match"] += [
                (image, f"a {colour} {shape}", "en"),
                (image, f"{GERMAN[colour]} {GERMAN[shape]}", "de"),
            ]
            known = (f"not {wrong} but {colour}", "") if number % 2 else ("", f"{colour}.npz")
            translated = f"{GERMAN[colour]} {GERMAN[shape]}", "1-0 2-1"
            tables["pretrain"].append((image, f"a {colour} {shape}", *translated, *known, ("en", "de")[number % 2]))
        headers = {
            "vqa": "question answer",
            "choice": "question choice1 choice2 answer",
            "classify": "text label",
            "match": "caption lang",
            "pretrain": "caption translation alignment knowledge graph lang",
        }
        for task, rows in tables.items():
            write_table(folder / f"{task}.{part}.csv", rows, ("image", *headers[task].split()))
    return folder


def usual_options(cases, task, options):
    """A few steps from scratch on the stored regions, unless `options` say otherwise. None leaves one out."""
    usual = EXACT | {"data": cases / f"{task}.train.csv", "task": task, "val": cases / f"{task}.val.csv", "steps": 4}
    if not options.keys() & {"from_", "bert"}:
        usual |= {"arch": "tiny", "width": 32}
    if "encoder" not in options:
        usual["regions"] = cases / "regions"
    return {name: value for name, value in (usual | options).items() if value is not None}


def fuse(cases, task, out, **options):
    return diptych.train_fusion(out=out, **usual_options(cases, task, options))


def task_of(cases, task, **options):
    """The loop's task, as a run would make it."""
    stopping = mock.patch.object(Loop, "run", autospec=True, side_effect=SystemExit)
    with stopping as run, suppress(SystemExit), tempfile.TemporaryDirectory() as out:
        fuse(cases, task, out, **{"dropout": 0, "val": None, "holdout": 0} | options)
    return run.call_args.args[0].task


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_lmdb(path, entries):
    import lmdb

    path.mkdir(parents=True)
    with lmdb.open(str(path), map_size=1 << 24) as store, store.begin(write=True) as writing:
        for key, value in entries.items():
            writing.put(key.encode(), value)
    return path


def write_image_store(path, regions, variant="feat_th0.2_max100_min10"):
    """`regions` is a folder of .npz files."""
    import msgpack

    entries = {}
    for file in sorted(regions.iterdir()):
        arrays = dict(np.load(file))
        if variant.endswith("_compressed"):
            np.savez_compressed(content := io.BytesIO(), **arrays)
            entries[file.name] = content.getvalue()
        else:
            entries[file.name] = msgpack.packb(
                {
                    name: {
                        b"nd": True,
                        b"type": one.dtype.str,
                        b"kind": b"",
                        b"shape": one.shape,
                        b"data": one.tobytes(),
                    }
                    for name, one in arrays.items()
                }
            )
    write_lmdb(path / variant, entries | {"__keys__": json.dumps(list(entries)).encode()})
    return path


def write_text_store(path, records, bert):
    import lz4.frame
    import msgpack

    write_lmdb(path, {key: lz4.frame.compress(msgpack.packb(record)) for key, record in records.items()})
    (path / "id2len.json").write_text(json.dumps({key: len(one["input_ids"]) for key, one in records.items()}))
    (path / "meta.json").write_text(json.dumps({"CLS": 2, "SEP": 3, "MASK": 4, "v_range": [5, 19], "bert": str(bert)}))
    return path


def write_vcr(folder, part, labelled=True):
    """The first object is the shape, and the second a corner of the background."""
    records, colours = [], list(COLOURS)
    boxes = {"boxes": [[6, 2, 42, 38, 0.9], [0, 0, 5, 5, 0.8]], "width": 48, "height": 40}
    (folder / "images" / "boxes.json").write_text(json.dumps(boxes))
    for number, (image, colour, shape) in enumerate(images_of(folder, part)):
        answers = [one for one in colours if one != colour][:3]
        answers.insert(number % 4, colour)
        reasons = ["that", "photo", SHAPES[shape == "disc"]]
        reasons.insert(number % 3, shape)
        records.append(
            {
                "annot_id": f"{part}-{number}",
                "img_fn": image,
                "metadata_fn": "images/boxes.json",
                "objects": [shape, "photo"],
                "question": ["is", [0], "of", [0, 1]],
                "answer_choices": [[[0], "is", one] for one in answers],
                "rationale_choices": [["a", one] for one in reasons],
            }
            | ({"answer_label": number % 4, "rationale_label": number % 3} if labelled else {})
        )
    return write_lines(folder / f"vcr.{part}.jsonl", records)
