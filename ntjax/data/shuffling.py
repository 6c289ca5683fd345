"""Endless shuffled batches for training. A batch is a function of the seed and the step alone."""

import functools
import logging
from collections.abc import Iterator

import numpy as np

from ntjax.data.dataset import Dataset
from ntjax.errors import UsageError, require

_LAST_STEP = 2**40
_MAX_UNREADABLE_RUN = 100


def training_batches(
    data: Dataset, batch_size: int, seed: int, start_step: int = 0, shard: tuple[int, int] = (0, 1)
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield uint8 images and int32 labels from `start_step` on. A batch may span two epochs.

    `shard=(i, n)` gives process i of n its contiguous slice of each global batch.
    """
    process, processes = shard
    require(len(data), "There are no images to train on. Check the data options.")
    require(0 <= process < processes, f"There is no shard {process} of {processes}. Count from 0.")
    require(
        batch_size > 0 and batch_size % processes == 0,
        f"batch_size is {batch_size}. Use a positive multiple of the number of processes, {processes}.",
    )
    require(seed >= 0 and start_step >= 0, f"The seed is {seed} and the first step {start_step}. Use 0 or more.")
    import grain

    @functools.lru_cache(maxsize=4)
    def order(epoch: int) -> np.ndarray:
        return np.random.default_rng([seed, epoch]).permutation(len(data))

    def batch(step: int) -> tuple[np.ndarray, np.ndarray]:
        share = batch_size // processes
        epochs, places = np.divmod(step * batch_size + process * share + np.arange(share), len(data))
        positions = [order(epoch)[places[epochs == epoch]] for epoch in range(epochs[0], epochs[-1] + 1)]
        return _read_all(data, np.concatenate(positions))

    steps = grain.MapDataset.range(start_step, _LAST_STEP)
    return iter(steps.map(batch).to_iter_dataset(grain.ReadOptions(num_threads=2, prefetch_buffer_size=4)))


def _read_all(data: Dataset, positions: np.ndarray, tries: int = _MAX_UNREADABLE_RUN) -> tuple[np.ndarray, np.ndarray]:
    """The next readable image of the set stands in for an unreadable one, so the shape never changes."""
    batch = data.read(positions)
    if not batch.skipped:
        return batch.images, batch.labels
    if not tries:
        raise UsageError("Too many images in a row are unreadable, such as {} ({}).".format(*batch.skipped[0]))
    for source, reason in batch.skipped:
        _warn_once(source, reason)
    read = np.isin(data.indices[positions], batch.indices)
    images, labels = np.empty((len(positions), *data.shape), np.uint8), np.empty(len(positions), np.int32)
    images[read], labels[read] = batch.images, batch.labels
    images[~read], labels[~read] = _read_all(data, (positions[~read] + 1) % len(data), tries - 1)
    return images, labels


@functools.cache
def _warn_once(source: str, reason: str) -> None:
    logging.getLogger(__name__).warning("Skipped %s: %s", source, reason)
