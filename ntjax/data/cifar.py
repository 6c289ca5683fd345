"""CIFAR-10's binary batches, mapped into memory. A record is a label byte and a 3x32x32 image."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ntjax.data.arrays import Arrays
from ntjax.data.classes import CIFAR10, Classes
from ntjax.data.dataset import Dataset
from ntjax.errors import choose, require

SIDE = 32
SHAPE = (SIDE, SIDE, 3)
RECORD_BYTES = 1 + 3 * SIDE * SIDE
FOLDER = "cifar-10-batches-bin"
FILES = {"train": [f"data_batch_{number}.bin" for number in range(1, 6)], "test": ["test_batch.bin"]}


class _Images:
    """Several files of records as one NHWC array."""

    def __init__(self, parts: Sequence[np.ndarray]) -> None:
        self.parts = parts
        self.starts = np.cumsum([0, *map(len, parts)])
        self.shape = (int(self.starts[-1]), *SHAPE)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        records = np.empty((len(indices), RECORD_BYTES), np.uint8)
        for start, part in zip(self.starts, self.parts, strict=False):
            inside = (indices >= start) & (indices < start + len(part))
            records[inside] = part[indices[inside] - start]
        planes = records[:, 1:].reshape(-1, 3, SIDE, SIDE)
        return np.stack([planes[:, channel] for channel in range(3)], axis=-1)  # faster than copying a transpose


def find(path: Path, split: str) -> list[Path]:
    """The split's files if `path` is a batch, a folder of batches or its parent; or else nothing."""
    if path.is_file() and path.suffix.lower() == ".bin":
        return [path]
    for folder in (path, path / FOLDER):
        if any((folder / name).exists() for names in FILES.values() for name in names):
            files = [folder / name for name in FILES[choose("data.split", split, FILES)]]
            for file in files:
                require(file.is_file(), f"The {split} split needs {file}. Unpack all of CIFAR-10's binary archive.")
            return files
    return []


def read(files: Sequence[Path], prefix: str, name: str = "cifar10", classes: Classes = CIFAR10) -> Dataset:
    parts, labels = [], []
    for file in files:
        size = file.stat().st_size
        require(
            size and size % RECORD_BYTES == 0,
            f"{file} is truncated or is no CIFAR-10 batch: its {size:,} bytes are not whole records of "
            f"{RECORD_BYTES:,}. Download it again.",
        )
        parts.append(np.asarray(np.memmap(file, np.uint8, "r")).reshape(-1, RECORD_BYTES))
        labels.append(parts[-1][:, 0].astype(np.int32))
        require(labels[-1].max() < 10, f"{file} is corrupt or is no CIFAR-10 batch: a label is over 9. Replace it.")
    return Arrays(_Images(parts), np.concatenate(labels), classes, f"{prefix}/").dataset(name)
