import subprocess
import sys

import numpy as np
import pytest

from ntjax.data import cifar, demo, load
from ntjax.errors import UsageError


def test_demo_is_the_start_of_cifar10():
    test, train = load("demo"), load("demo", "train")
    assert (len(test), len(train), test.shape) == (500, 1000, (32, 32, 3))
    batch = test.read(range(6))
    assert batch.labels.tolist() == [3, 8, 8, 0, 6, 6]
    assert batch.images[0, 0, :2].tolist() == [[158, 112, 49], [159, 111, 47]]
    assert (batch.sources[1], batch.names[1]) == ("test/1", "ship/1.png")
    assert train.read([0]).images[0, 0, 0].tolist() == [59, 62, 63]


def test_demo_is_written_losslessly(batches, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "COUNTS", {"train": 40})
    demo.write(batches, tmp_path / "out")
    assert demo.read("train", tmp_path / "out").fingerprint() == load("demo", "train", limit=40).fingerprint()


def test_classes_then_offset_then_limit_keep_indices_and_labels():
    whole = load("demo").read(range(500))
    expected = np.flatnonzero(np.isin(whole.labels, [3, 8, 9]))[2:7]
    data = load("demo", classes=["Cat", 8, "9"], offset=2, limit=5)
    batch = data.read(range(len(data)))
    np.testing.assert_array_equal(batch.indices, expected)
    np.testing.assert_array_equal(batch.images, whole.images[expected])
    np.testing.assert_array_equal(batch.labels, whole.labels[expected])
    assert data.take([4, 1]).read([0]).indices == expected[4]
    assert data.read([]).images.shape == (0, 32, 32, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": ""}, "data.name or data.path"),
        ({"name": "cifar01"}, "Did you mean 'cifar10'"),
        ({"name": "imagenet2012"}, "not prepared"),
        ({"split": "tset"}, "Did you mean 'test'"),
        ({"name": "cifar10", "split": "trian"}, "Did you mean 'train'"),
        ({"path": "no/such/folder"}, "does not exist"),
        ({"size": 64}, "32 px"),
        ({"size": 1025}, "1 to 1024"),
        ({"limit": -1}, "data.limit"),
        ({"offset": -1}, "data.offset"),
        ({"offset": 500}, "skips all 500"),
        ({"classes": ["shp"]}, "Did you mean 'ship'"),
        ({"classes": [10]}, "0 to 9"),
        ({"class_names": ["a"]}, "does not apply"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(UsageError, match=message):
        load(**{"name": "demo", **options})


def test_batches_by_folder_parent_or_file(batches):
    expected = load("demo", "train").read([59, 0, 12, 11])
    for path in (batches, batches.parent):
        batch = load("cifar10", "train", str(path)).read([59, 0, 12, 11])
        np.testing.assert_array_equal(batch.images, expected.images)
        assert (batch.names, batch.sources) == (expected.names, expected.sources)
    assert load("", path=str(batches)).fingerprint() == load("demo", limit=12).fingerprint()
    one = load("cifar10", path=str(batches / "data_batch_2.bin")).read([0])
    np.testing.assert_array_equal(one.images[0], expected.images[2])


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "truncated"), (bytes(5000), "truncated"), (b"\xff" * cifar.RECORD_BYTES, "label is over 9")],
    ids=["empty", "short", "corrupt"],
)
def test_damaged_batch(batches, content, message):
    (batches / "test_batch.bin").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        load("cifar10", path=str(batches))


def test_missing_batch_and_wrong_label_space(batches):
    (batches / "data_batch_4.bin").unlink()
    with pytest.raises(UsageError, match="data_batch_4.bin"):
        load("cifar10", "train", str(batches))
    with pytest.raises(UsageError, match="data.name=cifar10"):
        load("imagenet2012", path=str(batches / "test_batch.bin"))


def test_loading_leaves_slow_imports_alone():
    code = "import sys, ntjax.data; ntjax.data.load('demo'); print({'grain', 'tensorflow_datasets'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
