"""Near copies are found, and images that merely look alike are not taken for them."""

import io
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

import diptych
from diptych.cli.main import main
from diptych.data.media.sketches import sketch_of, stacked
from diptych.data.splits import near_copies
from diptych.data.splits.near_copies import Originals, components, group_copies
from tests.pictures import COLOURS, draw, photo, write_table


def compressed(image, quality=50):
    image.save(content := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(content)


CHANGES = {
    "resaved": compressed,
    "resized": lambda image: image.resize((50, 37)),
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.25),
    "darkened": lambda image: ImageEnhance.Brightness(image).enhance(0.7),
    "cropped": lambda image: image.crop((6, 4, 114, 86)),
    "cropped at a corner": lambda image: image.crop((10, 8, 120, 90)),
    "mirrored": ImageOps.mirror,
    "all at once": lambda image: compressed(ImageOps.mirror(image.crop((2, 5, 115, 90))).point(lambda one: one * 0.9)),
}


def sketches(images):
    return stacked(list(map(sketch_of, images)))


def groups_of(every):
    return group_copies(every).groups


def sizes(groups):
    return sorted(Counter(groups.tolist()).values(), reverse=True)


def page(seed):
    random, image = np.random.default_rng(seed), Image.new("RGB", (210, 297), "white")
    for top in range(25, 270, 8):
        edges = np.minimum(20 + np.cumsum([0, *random.integers(6, 24, 28)]), 190).tolist()
        for left, right in pairwise(edges):
            if right - left > 3:
                ImageDraw.Draw(image).rectangle((left, top, right - 3, top + 3), (90, 90, 90))
    return image


@pytest.mark.parametrize("change", CHANGES)
def test_each_copy_joins_its_original_and_no_other(change):
    originals = [photo(seed) for seed in range(40)]
    copies = list(map(CHANGES[change], originals))
    groups = groups_of(sketches(originals + copies))
    assert (groups[:40] == groups[40:]).all() and sizes(groups) == [2] * 40
    known = Originals(sketches(originals[:20]), sketches([]))
    assert [known.has_copy(sketch_of(copy)) for copy in copies] == [True] * 20 + [False] * 20


def test_clusters_of_copies_that_are_nearest_to_each_other_still_join():
    views = [photo(0), CHANGES["cropped"](photo(0))]
    copies = [compressed(view, quality) for view in views for quality in range(50, 95, 5)]
    assert sizes(groups_of(sketches([*copies, photo(1)]))) == [18, 1]


def test_look_alikes_do_not_chain_and_their_copies_are_still_found():
    random = np.random.default_rng(0)
    products = [draw(colour, "disc", random).resize((96, 80)) for colour in COLOURS for _ in range(15)]
    for alike in (products, [page(seed) for seed in range(90)]):
        groups = groups_of(sketches([*alike, *(compressed(image, 90) for image in alike[:10])]))
        assert (groups[:10] == groups[90:]).all()
        assert sizes(groups)[0] <= 5 and len(sizes(groups)) > 70


def test_a_photo_may_have_any_number_of_copies_unless_they_fill_the_data():
    random = np.random.default_rng(0)

    def copies(seed):
        boxes = random.integers(0, 6, (50, 4)) * [1, 1, -1, -1] + [0, 0, 120, 90]
        return [compressed(photo(seed).crop(box), 90) for box in boxes.tolist()]

    found = group_copies(sketches(image for seed in range(6) for image in copies(seed)))
    assert sizes(found.groups) == [50] * 6 and not found.is_doubtful.any()
    assert group_copies(sketches(copies(0))).is_doubtful.all()


def test_one_shape_in_many_colours_is_a_crowd_however_few_they_are():
    random = np.random.default_rng(1)
    assert len(sizes(groups_of(sketches(draw(colour, "disc", random) for colour in [*COLOURS] * 3)))) >= 16


def test_one_product_in_two_colours_is_two_images():
    discs = [draw(colour, "disc", np.random.default_rng(0)) for colour in ("red", "blue", "green")]
    assert sizes(groups_of(sketches(discs))) == [1, 1, 1]
    assert sizes(groups_of(sketches(Image.new("RGB", (9, 9), (grey,) * 3) for grey in (0, 90, 255)))) == [1, 1, 1]


def test_the_forest_finds_what_a_full_search_does_in_any_order(monkeypatch):
    images = [photo(seed) for seed in range(400)]
    every = sketches(images + [CHANGES["all at once"](image) for image in images[:100]])
    whole = groups_of(every)
    monkeypatch.setattr(near_copies, "_LEAF", 40)
    order = np.random.default_rng(0).permutation(len(every))
    assert sizes(whole) == [2] * 100 + [1] * 300
    assert (groups_of(every[order]) == whole[order]).all()


@given(st.lists(st.tuples(st.integers(0, 29), st.integers(0, 29)), max_size=40))
def test_components_equal_a_plain_search(links):
    reached = np.eye(30, dtype=int)
    for first, second in links:
        reached[first, second] = reached[second, first] = 1
    for _ in range(5):
        reached = np.minimum(reached @ reached, 1)
    assert (components(30, np.array(links, np.int64).reshape(-1, 2)) == reached.argmax(1)).all()


def test_check_lists_the_groups_and_the_copies_that_leak(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, image in {"a.png": photo(0), "a.bmp": photo(0), "b.png": photo(1), "c.png": photo(2)}.items():
        image.save(name)
    CHANGES["all at once"](photo(0)).save("a.jpg")
    CHANGES["mirrored"](photo(1)).save("val.jpg")
    write_table("t.csv", [(name, "text") for name in ("a.png", "a.bmp", "a.jpg", "b.png", "c.png")])
    result = diptych.check("t.csv", val=write_table("val.csv", [("val.jpg", "text")]))
    assert (result["near_duplicates"], result["leaks"]) == ([["a.bmp", "a.jpg", "a.png"]], ["b.png"])
    assert main(["check", "t.csv"]) == 0
    assert "1 group of near copies, with 3 files" in capsys.readouterr().out
