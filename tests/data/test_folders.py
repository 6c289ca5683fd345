import os

import numpy as np
import pytest

from ntjax.data import from_arrays, load
from ntjax.data.classes import fold, imagenet
from ntjax.errors import UsageError


def read(path, name="cifar10", **options):
    data = load(name, path=str(path), **options)
    return data.read(range(len(data)))


def test_imagenet_classes_keep_their_true_indices(tmp_path, put):
    for folder in ("GOLDEN_retriever", "N01443537", "tinca tinca"):
        put(f"{folder}/a.png")
    batch = read(tmp_path, "imagenet2012")
    assert batch.labels.tolist() == [207, 1, 0]
    assert batch.images.shape == (3, 224, 224, 3)


def test_every_imagenet_name_and_id_maps_back():
    classes = imagenet()
    assert list(map(classes.index, classes.names)) == list(map(classes.index, classes.folders)) == list(range(1000))


@pytest.mark.parametrize(
    ("folder", "name", "message"),
    [
        ("crane", "imagenet2012", "ambiguous.*n02012849 or n03126707"),
        ("goldfsh", "imagenet2012", "Did you mean 'goldfish'"),
        ("10", "cifar10", "0 to 9"),
        ("cat", "", "data.class_names"),
    ],
)
def test_bad_class_folder(tmp_path, put, folder, name, message):
    put(f"{folder}/a.png")
    with pytest.raises(UsageError, match=message):
        read(tmp_path, name)


def test_own_classes_by_name_or_index(tmp_path, put):
    put("names/ant/a.png"), put("names/zebra/a.png"), put("numbers/10/a.png"), put("numbers/2/a.png")
    assert read(tmp_path / "names", "", class_names=["zebra", "cow", "ant"]).labels.tolist() == [2, 0]
    assert read(tmp_path / "numbers", "").labels.tolist() == [10, 2]
    assert read(tmp_path / "numbers", "", classes=[2]).indices.tolist() == [1]
    with pytest.raises(UsageError, match="No image belongs"):
        read(tmp_path / "numbers", "", classes=[3])


def test_own_size_is_found_or_asked_for(tmp_path, put):
    put("a.png", np.zeros((20, 30, 3), np.uint8))
    assert read(tmp_path, "").images.shape == (1, 20, 30, 3)
    put("b.png")
    with pytest.raises(UsageError, match="a.png is 30x20 and b.png is 32x32. Set data.size"):
        read(tmp_path, "")
    assert read(tmp_path, "", size=16).images.shape == (2, 16, 16, 3)
    with pytest.raises(UsageError, match="1 to 1024"):
        read(put("c.png", np.zeros((1025, 2, 3), np.uint8)), "")


def test_loose_images_and_a_single_file_have_no_labels(tmp_path, put):
    put("b.png"), put("a.jpg")
    (tmp_path / "empty").mkdir()
    assert not load("cifar10", path=str(tmp_path)).labelled
    assert read(tmp_path).labels.tolist() == [-1, -1]
    assert read(tmp_path / "a.jpg").names == ["a.png"]
    with pytest.raises(UsageError, match="needs labels"):
        read(tmp_path, classes=["cat"])


def test_no_images_or_a_mix_of_loose_and_classed(tmp_path, put):
    with pytest.raises(UsageError, match="no images"):
        read(tmp_path)
    put("cat/a.png"), put("b.png")
    with pytest.raises(UsageError, match="loose images, such as 'b.png'"):
        read(tmp_path)


@pytest.mark.parametrize(("train", "validation"), [("train", "val"), ("Train", "valid")])
def test_split_folders(tmp_path, put, train, validation):
    put(f"{train}/cat/a.png"), put(f"{validation}/goldfish/b.png")
    assert read(tmp_path, split="train").sources == ["cat/a.png"]
    assert read(tmp_path, "imagenet2012").sources == ["goldfish/b.png"]
    with pytest.raises(UsageError, match="data.split 'test'"):
        read(tmp_path)


def test_all_suffixes_are_read_and_no_output_collides(tmp_path, put):
    files = ["A.JPEG", "a.gif", "a.jpg", "a.jpg.png", "a.png", "a.webp", "b.bmp", "b.png/c.png", "é.tif", "e\u0301.bmp"]
    for file in [*files, "猫.jfif", "x" * 251 + ".jpg"]:
        put(f"cat/{file}")
    batch = read(tmp_path)
    names = dict(zip(batch.sources, batch.names, strict=True))
    assert len(set(map(fold, batch.names))) == 12
    assert all(name.endswith(".png") and len(name) < 240 for name in batch.names)
    assert (names["cat/a.png"], names["cat/猫.jfif"]) == ("cat/a.png", "cat/猫.png")
    assert names["cat/b.bmp"] == "cat/b.bmp.png"
    assert read(tmp_path, offset=2, limit=1).names == batch.names[2:3]


def test_names_that_are_not_utf8(tmp_path, put):
    try:
        put(os.fsdecode(b"\xfe.png")), put(os.fsdecode(b"\xff.png"))
    except OSError:
        pytest.skip("this file system refuses such names")
    batch = read(tmp_path)
    assert batch.sources == [r"\xfe.png", r"\xff.png"]
    assert len({name.encode() for name in batch.names}) == 2


def test_litter_is_ignored(tmp_path, put):
    put("dog/a.png"), put(".ipynb_checkpoints/a.png"), put("dog/.cache/a.png"), put("__MACOSX/dog/a.png")
    for litter in (".DS_Store", "dog/._a.jpg", "dog/Thumbs.db", "notes.txt"):
        (tmp_path / litter).write_bytes(b"litter")
    batch = read(tmp_path)
    assert (batch.sources, batch.labels.tolist(), batch.skipped) == (["dog/a.png"], [5], [])


def test_nested_and_linked_folders(tmp_path, put):
    put("set/cat/2020/a.png"), put("elsewhere/b.png")
    links = {"dog": "../elsewhere", "cat/up": "..", "cat/above": "../..", "cat/gone.png": "nowhere", "cat/me": "me"}
    for link, target in links.items():
        (tmp_path / "set" / link).symlink_to(target)
    batch = read(tmp_path / "set")
    assert (batch.sources, batch.labels.tolist()) == (["cat/2020/a.png", "dog/b.png"], [3, 5])
    assert batch.skipped == [("cat/gone.png", "a broken link, or not a regular file")]


def test_output_is_an_image_folder_with_the_same_pixels_and_labels(tmp_path, put):
    names = ["=1+1", "<b>", "../up", ".hidden", "Twin", "twin", "2", "train", "a/b", ""]
    images = np.random.default_rng(0).integers(0, 256, (10, 224, 224, 3), np.uint8)
    batch = from_arrays(images, range(10), names).read(range(10))
    for name, image in zip(batch.names, batch.images, strict=True):
        put(name, image)
    again = read(tmp_path, "", class_names=names, size=224)
    assert sorted(again.labels) == list(range(10))
    np.testing.assert_array_equal(again.images, images[again.labels])


def test_markup_in_names_stays_as_it_is(tmp_path, put):
    put("<b>/=1+1.png")
    batch = read(tmp_path, "", class_names=["<b>"])
    assert batch.sources == batch.names == ["<b>/=1+1.png"]


def test_fingerprint_follows_contents_and_labels_but_not_times(tmp_path, put):
    def fingerprint():
        return load("cifar10", path=str(tmp_path), limit=1).fingerprint()

    path = put("cat/a.bmp")
    first = fingerprint()
    os.utime(path, (0, 0))
    put("truck/unselected.png")
    assert fingerprint() == first
    os.utime(put("cat/a.bmp"), (0, 0))
    second = fingerprint()
    path.parent.rename(tmp_path / "dog")
    assert len({first, second, fingerprint()}) == 3
