"""No other file ever stands in for a missing one."""

import shlex
import shutil

import pytest

import diptych
from diptych import InputError
from diptych.cli.main import main
from diptych.data.config import DataOptions
from diptych.data.reading import read_dataset
from tests.pictures import noise, write_table

NAMES = ["0.png", "1.png", "2.png"]


def fill(folder, names=NAMES):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        noise(abs(hash((folder.name, name)))).save(folder / name)
    return folder


def table_of(path, sources):
    path.parent.mkdir(exist_ok=True)
    return write_table(path, [(source, f"about {number}") for number, source in enumerate(sources)])


def found(table, secondary=False, **options):
    dataset = read_dataset(table, DataOptions(**options), secondary=secondary)
    return [sample.image.location for sample in dataset.samples]


def commands(table, trained, tmp_path):
    yield ["check", table]
    yield ["train", "clip", table, "--arch", "tiny", "--steps", "1", "--holdout", "0", "--out", tmp_path / "run"]
    yield ["index", trained["model"], table, "--out", tmp_path / "index"]
    yield ["embed", trained["model"], table, "--out", tmp_path / "vectors.npy"]
    yield ["classify", trained["model"], table, "--labels", "a,b"]
    yield ["eval", trained["model"], table]
    yield ["pack", table, "--out", tmp_path / "shards"]


@pytest.mark.parametrize("beside", ["masks", "images", "photos", "."])
def test_an_unplugged_drive_is_not_replaced_and_the_advice_works(trained, tmp_path, capsys, beside):
    table = table_of(tmp_path / "my set/t.csv", [tmp_path / "drive/photos" / name for name in NAMES])
    other = fill(table.parent / beside)
    for command in commands(table, trained, tmp_path):
        assert main(list(map(str, command))) == 2
        error = capsys.readouterr().err
        assert "were not found" in error
    (_, folder) = shlex.split(error.partition("pass ")[2].strip().removesuffix("."))
    assert found(table, images=folder) == [other / name for name in NAMES]


def test_every_command_says_where_it_takes_the_images_from(trained, tmp_path, capsys):
    table, images = table_of(tmp_path / "set/t.csv", NAMES), fill(tmp_path / "set/images")
    for command in commands(table, trained, tmp_path):
        assert main(list(map(str, command))) == 0
        assert f"are taken from {images}." in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("table", "folders"),
    [
        ("t.csv", ["masks"]),
        ("masks.csv", ["masks"]),
        ("t.csv", ["images/masks"]),
        ("t.csv", ["mask_images"]),
        ("t.csv", ["images", "originals"]),
        ("val.csv", ["train"]),
    ],
)
def test_a_folder_whose_name_does_not_vouch_for_it_is_only_offered(tmp_path, table, folders):
    for folder in folders:
        fill(tmp_path / "set" / folder)
    with pytest.raises(InputError, match=f"are in .*{folders[0]}.* may be other files.*--images"):
        found(table_of(tmp_path / "set" / table, NAMES))


def test_split_folders_without_a_name_in_common_are_joined(tmp_path):
    train, test = fill(tmp_path / "set/train", NAMES[:2]), fill(tmp_path / "set/test", NAMES[2:])
    assert found(table_of(tmp_path / "set/t.csv", NAMES)) == [train / "0.png", train / "1.png", test / "2.png"]


def test_a_table_has_one_place_for_all_its_rows(tmp_path):
    train, val = fill(tmp_path / "train"), fill(tmp_path / "val", NAMES[:2])
    for table in (table_of(val / "t.csv", NAMES), table_of(tmp_path / "val.csv", NAMES)):
        assert found(table, secondary=True, images=train) == [val / "0.png", val / "1.png"]
    assert found(table_of(train / "t.csv", NAMES), images=val) == [val / "0.png", val / "1.png"]
    checked = diptych.check(table_of(tmp_path / "train.csv", NAMES), val=val / "t.csv", images=train)
    assert checked["shared_with_val"] == 0

    (tmp_path / "mount").mkdir()
    with pytest.raises(InputError, match=r"not found in .*mount"):
        found(train / "t.csv", images=tmp_path / "mount")
    with pytest.raises(InputError, match="may be other files"):
        found(table_of(tmp_path / "second.csv", [f"/drive/val/{name}" for name in NAMES]), secondary=True, images=train)
    shutil.move(val, tmp_path / "validation photos")
    with pytest.raises(InputError, match="may be other files"):
        found(tmp_path / "val.csv", secondary=True, images=train)


def test_a_name_without_its_extension_is_not_completed_by_a_mask(tmp_path):
    folder = fill(tmp_path / "set", ["0.jpg", "1.webp", "2.JPG"])
    table = table_of(folder / "t.csv", "012")
    assert [path.name for path in found(table)] == ["0.jpg", "1.webp", "2.JPG"]
    fill(folder)
    (folder / "0.jpg").unlink()
    with pytest.raises(InputError, match=r"'1' could be 1\.png or 1\.webp"):
        found(table)


def test_a_second_table_with_a_folder_of_its_name_is_not_given_the_training_images(tmp_path):
    fill(tmp_path / "train"), fill(tmp_path / "holdout")
    with pytest.raises(InputError, match="may be other files"):
        found(table_of(tmp_path / "holdout.csv", NAMES), secondary=True, images=tmp_path / "train")


@pytest.mark.parametrize(("other", "has_link"), [("test", False), ("train", True)])
def test_a_lone_split_does_not_stand_in_for_an_unplugged_drive(tmp_path, other, has_link):
    fill(tmp_path / other)
    if has_link:
        (tmp_path / "images").symlink_to(tmp_path / "unplugged")
    with pytest.raises(InputError, match="--images"):
        found(table_of(tmp_path / "pairs.csv", NAMES))


def test_a_path_that_only_looks_like_an_upload_is_a_path(tmp_path):
    fill(tmp_path, [*NAMES, "0a1b2c3d-x.png"])
    with pytest.raises(InputError, match="--images"):
        found(table_of(tmp_path / "t.csv", [f"/data/upload/2023/{name}" for name in NAMES]))
    assert found(table_of(tmp_path / "t.csv", ["/data/upload/3/0a1b2c3d-x.png"])) == [tmp_path / "0a1b2c3d-x.png"]
