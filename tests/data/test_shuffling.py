from itertools import islice

import numpy as np
import pytest

from ntjax.data import from_arrays, load, training_batches
from ntjax.errors import UsageError

DATA = from_arrays(np.broadcast_to(np.arange(10, dtype=np.uint8)[:, None, None, None], (10, 4, 4, 3)), range(10))


def labels(steps, batch_size=4, seed=0, **options):
    return np.stack([batch[1] for batch in islice(training_batches(DATA, batch_size, seed, **options), steps)])


@pytest.mark.parametrize("batch_size", [4, 24])
def test_each_epoch_is_a_new_permutation(batch_size):
    epochs = labels(10, batch_size).reshape(-1, 10)
    assert (np.sort(epochs) == np.arange(10)).all()
    assert len(np.unique(epochs, axis=0)) == len(epochs)


def test_images_stay_with_their_labels():
    images, found = next(training_batches(DATA, 16, 0))
    assert (images.dtype, found.dtype) == (np.uint8, np.int32)
    np.testing.assert_array_equal(images[:, 0, 0, 0], found)


def test_a_batch_depends_on_seed_and_step_alone():
    np.testing.assert_array_equal(labels(3, start_step=7), labels(10)[7:])
    np.testing.assert_array_equal(labels(1, start_step=10**9 + 1), labels(2, start_step=10**9)[1:])
    assert (labels(3, seed=1) != labels(3)).any()


def test_shards_are_slices_of_the_global_batch():
    np.testing.assert_array_equal(np.hstack([labels(6, shard=(i, 2)) for i in range(2)]), labels(6))


@pytest.mark.parametrize(
    ("batch_size", "seed", "shard"), [(5, 0, (0, 2)), (0, 0, (0, 1)), (4, 0, (2, 2)), (4, -1, (0, 1))]
)
def test_bad_options_are_refused_at_once(batch_size, seed, shard):
    with pytest.raises(UsageError):
        training_batches(DATA, batch_size, seed, shard=shard)


def test_an_unreadable_image_is_replaced(tmp_path, put, caplog):
    put("bird/a.png"), put("cat/broken.png").write_bytes(b""), put("dog/a.png")
    data = load("cifar10", path=str(tmp_path))
    images, found = next(training_batches(data, 3, 0))
    assert (images.shape, sorted(found)) == ((3, 32, 32, 3), [2, 5, 5])
    assert "cat/broken.png" in caplog.text
    with pytest.raises(UsageError, match="unreadable"):
        next(training_batches(data.take([1]), 1, 0))
